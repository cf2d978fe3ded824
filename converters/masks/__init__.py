"""`--masks`: finding each image's mask, learning what its values mean, and storing it as class numbers."""
