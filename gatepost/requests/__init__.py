"""What commands ask for, in a form that is the same in this process and through a running `serve`."""
