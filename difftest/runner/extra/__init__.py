"""Runs that a case needs besides the main one."""
