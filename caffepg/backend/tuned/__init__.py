"""Faster C++ layers and solvers that replace the stock ones in memory."""
