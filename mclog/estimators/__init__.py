"""The mathematics, on plain arrays and integer codes: no file, label or terminal."""
