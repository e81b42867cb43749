from torchrules.diagnostics._findings._writing.names import leaf_name, module_name

__all__ = ["leaf_name", "module_name"]
