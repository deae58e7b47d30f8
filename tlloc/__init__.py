"""Find the units that a language model recruits for a task, and test whether they cause the behaviour.

import tlloc

model = tlloc.load_model("gpt2")
train, test = tlloc.load_benchmark("sample")["subject_verb_simple"].split()
units = tlloc.localize(model, train).top(percent=1)
tlloc.ablate(model, test, units)
"""

# Each public name is imported on first use, since torch takes seconds.
lazy from tlloc import aggregate
lazy from tlloc.aggregate.breakdown import Breakdown, ConsistencyCurve, Evidence, Relation, Training
lazy from tlloc.aggregate.checkpoints import across_training
lazy from tlloc.aggregate.cross_ablation import CrossAblation
lazy from tlloc.aggregate.curves import consistency_curve
lazy from tlloc.aggregate.honest_overlap import honest_overlap
lazy from tlloc.aggregate.matrix import OverlapMatrix
lazy from tlloc.aggregate.specificity import cross_ablate, specificity
lazy from tlloc.attribution.attribute import attribute
lazy from tlloc.attribution.estimate_check import EstimateCheck
lazy from tlloc.attribution.estimates import check_estimates
lazy from tlloc.cached_run import CachedRun
lazy from tlloc.circuits.check import check_circuit
lazy from tlloc.circuits.circuit_check import CircuitCheck
lazy from tlloc.circuits.find import find_circuit
lazy from tlloc.controls.confounds import control_for
lazy from tlloc.controls.consistency import Consistency
lazy from tlloc.controls.covariates import Covariates
lazy from tlloc.controls.cross_validate import cross_validate, rank_folds
lazy from tlloc.controls.measure import covariates
lazy from tlloc.controls.replication import FoldRankings
lazy from tlloc.controls.resampled import Stability
lazy from tlloc.controls.stability import stability
lazy from tlloc.core.errors import InputError, NotApplicableError
lazy from tlloc.core.protocol import DEFAULT, PAPER, Protocol
lazy from tlloc.decoding.decoded import DirectEffects, LogitLens
lazy from tlloc.directions.directions import Directions
lazy from tlloc.directions.find import find_directions
lazy from tlloc.directions.steering_sweep import SteeringSweep
lazy from tlloc.directions.sweep import sweep_steering
lazy from tlloc.explorer.widget import Explorer, explore
lazy from tlloc.inspection.inspect import inspect
lazy from tlloc.inspection.inspection import Inspection
lazy from tlloc.interventions.ablate import ablate, ablating, steer, steering
lazy from tlloc.interventions.ablation import Ablation
lazy from tlloc.interventions.dose import dose_curve
lazy from tlloc.interventions.dose_response import DoseCurve
lazy from tlloc.interventions.patching import Patching
lazy from tlloc.interventions.random_sets import random_controls
lazy from tlloc.localization.activations import Activations, TextActivations
lazy from tlloc.localization.capture import capture
lazy from tlloc.localization.compare import compare, overlap
lazy from tlloc.localization.comparison import Comparison
lazy from tlloc.localization.localize import localize
lazy from tlloc.localization.overlap import Overlap
lazy from tlloc.localization.ranking import Ranking
lazy from tlloc.models.loading import load_model
lazy from tlloc.models.sources import model_revision
lazy from tlloc.saved import load
lazy from tlloc.scoring.generate import generate, next_tokens
lazy from tlloc.scoring.score import score
lazy from tlloc.scoring.scores import Scores, TextScores
lazy from tlloc.scoring.tokenization import TextTokenization, Tokenization
lazy from tlloc.scoring.tokenize import tokenize
lazy from tlloc.stimuli.benchmarks import Benchmark, load_benchmark
lazy from tlloc.stimuli.pairs import Pairs
lazy from tlloc.stimuli.readers import read_pairs
lazy from tlloc.stimuli.readers.single import read_texts
lazy from tlloc.stimuli.templates import Template
lazy from tlloc.stimuli.text_types import Chat
lazy from tlloc.stimuli.texts import Texts
lazy from tlloc.study.result import Study
lazy from tlloc.study.run import plan_study, run_study
lazy from tlloc.units.direction import Direction
lazy from tlloc.units.edge import Edge
lazy from tlloc.units.sets import Units
lazy from tlloc.units.unit import Unit

__all__ = [
    "DEFAULT",
    "PAPER",
    "Ablation",
    "Activations",
    "Benchmark",
    "Breakdown",
    "CachedRun",
    "Chat",
    "CircuitCheck",
    "Comparison",
    "Consistency",
    "ConsistencyCurve",
    "Covariates",
    "CrossAblation",
    "DirectEffects",
    "Direction",
    "Directions",
    "DoseCurve",
    "Edge",
    "EstimateCheck",
    "Evidence",
    "Explorer",
    "FoldRankings",
    "InputError",
    "Inspection",
    "LogitLens",
    "NotApplicableError",
    "Overlap",
    "OverlapMatrix",
    "Pairs",
    "Patching",
    "Protocol",
    "Ranking",
    "Relation",
    "Scores",
    "Stability",
    "SteeringSweep",
    "Study",
    "Template",
    "TextActivations",
    "TextScores",
    "TextTokenization",
    "Texts",
    "Tokenization",
    "Training",
    "Unit",
    "Units",
    "ablate",
    "ablating",
    "across_training",
    "aggregate",
    "attribute",
    "capture",
    "check_circuit",
    "check_estimates",
    "compare",
    "consistency_curve",
    "control_for",
    "covariates",
    "cross_ablate",
    "cross_validate",
    "dose_curve",
    "explore",
    "find_circuit",
    "find_directions",
    "generate",
    "honest_overlap",
    "inspect",
    "load",
    "load_benchmark",
    "load_model",
    "localize",
    "model_revision",
    "next_tokens",
    "overlap",
    "plan_study",
    "random_controls",
    "rank_folds",
    "read_pairs",
    "read_texts",
    "run_study",
    "score",
    "specificity",
    "stability",
    "steer",
    "steering",
    "sweep_steering",
    "tokenize",
]
