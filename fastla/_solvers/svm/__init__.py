"""Support vector machines: their dual problems, and the outer loops of the SMO solver."""
