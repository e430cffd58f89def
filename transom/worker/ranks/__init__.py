"""The processes of one worker: how they meet, share out work and die together."""
