"""Respell nodes of a prepared model for one vendor, at each compile and trial. Unlike a pass, this asks the vendor."""
