"""What a program is made of: nodes, constants, sizes, and the scope that collects them."""
