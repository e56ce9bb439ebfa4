"""Statistics on plain arrays: importance weights, mergeable moments and intervals."""
