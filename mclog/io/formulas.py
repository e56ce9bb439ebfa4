from mclog.io.sheets import guarded

__all__ = ["guarded"]
