"""The file formats. `interface` says what a format must do, and `registry` lists those that there are."""
