"""Telling the node that runs a compiled backward graph from other Functions' nodes."""


def runs_compiled_graph(function: type) -> bool:
    # AOTAutograd defines a new class for each graph, so there is none to compare with.
    return function.__name__ == "CompiledFunction" and function.__module__.startswith("torch._functorch.")
