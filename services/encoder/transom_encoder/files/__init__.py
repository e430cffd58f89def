"""Reads images, video and sound as people send them. It needs no torch.

Only a reader imports the modules that use Pillow or PyAV.
"""
