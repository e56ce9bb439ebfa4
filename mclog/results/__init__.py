"""The frozen results that the public calls return, and their wording."""
