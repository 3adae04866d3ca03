"""Yes/no questions about one picture, answered with the models' biases taken out."""
