"""Options, the settings that declare them, and the files and arguments that set them."""
