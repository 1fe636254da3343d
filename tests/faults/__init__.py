"""Fault injection tests, on two nodes of each server and on both databases."""
