from torchrules.diagnostics._findings._source.locations import locate

__all__ = ["locate"]
