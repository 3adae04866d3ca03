"""`gatepost bench`: engines and models, side by side on the owner's machine."""
