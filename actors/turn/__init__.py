"""What a model's turn adds to the kernel's: a place, an owner and a meter."""
