"""Keep decoded pixels on disk, and recognise the images that a model was trained on."""
