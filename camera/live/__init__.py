"""Live analysis of every camera, in the perception process. Times are Unix seconds."""
