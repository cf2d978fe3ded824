"""`fastload select`: choosing the images to train on, by lists, by classes and by their vectors."""
