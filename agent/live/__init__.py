"""Takes in what live cameras and watched folders yield, for as long as `serve` runs."""
