"""Tables in files and frames: finding, decoding and writing them. Nothing here knows of episodes."""
