from mclog.io.values import as_text, in_type, typed_out

__all__ = ["as_text", "in_type", "typed_out"]
