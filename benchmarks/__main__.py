"""Runs a measurement or an experiment: python benchmarks COMMAND [OPTIONS]."""

import sys
from importlib import import_module

import typer

# Each command is the function `main` of a module.
COMMANDS = {
    "speed": ("speed", "Every function and command, beside its baselines and its floor"),
    "shortcuts": ("fast_paths", "What each fast path gains"),
    "families": ("families", "Other architectures beside a Llama of the same shape"),
    "host": ("host", "The host's time, on a model too narrow for its matrix products to matter"),
    "rounding": ("rounding", "How far bfloat16 moves a score"),
    "memory": ("memory", "Peak memory, and the time to start"),
    "explorer": ("explorer", "The explorer's latencies, in a browser"),
    "gpu": ("gpu", "Timings on a GPU, with models of GPT-2 XL's and Mistral-7B's shapes"),
    "reproduce_blimp": ("experiments.reproduce_blimp", "The paper's figures for gpt2"),
    "agreement_neurons": ("experiments.agreement_neurons", "What 92 neurons cost"),
    "causalgym": ("experiments.causalgym", "Each method of finding directions, on CausalGym"),
    "mechanisms": ("experiments.mechanisms", "Whether kinds of agreement share a mechanism"),
    "french_steering": ("experiments.french_steering", "A direction from unpaired French and English requests"),
}

if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
    sys.exit("\n".join([__doc__, *(f"  {name:<19}{purpose}" for name, (_, purpose) in COMMANDS.items())]))
module = import_module(COMMANDS[sys.argv.pop(1)][0])
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command(help=module.__doc__)(module.main)
app()
