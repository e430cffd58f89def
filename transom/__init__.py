"""The library that Transom's services share."""
