"""The closed catalogue of findings."""

from enum import StrEnum
from typing import Any, Literal, Self

import msgspec

Severity = Literal["info", "warning", "error"]


class Finding(msgspec.Struct):
    """Something that the reader of a result should know, and what to do about it. `Code` makes them."""

    code: str
    severity: Severity
    message: str
    advice: str
    evidence: dict[str, Any] = {}


class Topic(StrEnum):
    """The sections of the reference page."""

    ANSWERS = "Answers"
    COMPILING = "Compilation"
    TIMING = "Timing"
    NO_RESULT = "Cases without a result"
    PROFILES = "Profiles"
    TRACE_TIME = "Where a trace's time goes"
    TRACE_FILES = "Trace files"
    TRACE_DIFFS = "Comparing two traces"
    GATE = "Comparing two saved benchmarks"
    CAPTURE = "What an estimate could follow"
    PRICING = "An estimate's time"
    MEMORY = "An estimate's memory"
    DEVICES = "Devices"
    TUNING = "Tuning"
    SCRIPTS = "Scripts and revisions"


class Code(StrEnum):
    """Every finding that a command can report. Released codes keep their spelling.

    An entry is the code, its topic, the commands that report it, what it means and what to do. After a
    change, `scripts/findings_page.py` writes the reference page again.
    """

    topic: Topic
    commands: tuple[str, ...]
    meaning: str
    remedy: str

    def __new__(cls, code: str, topic: Topic, commands: str, meaning: str, remedy: str) -> Self:
        self = str.__new__(cls, code)
        self._value_, self.topic, self.commands = code, topic, tuple(commands.split())
        self.meaning, self.remedy = meaning, remedy
        return self

    def finding(
        self, severity: Severity, message: str, advice: str, evidence: dict[str, Any] | None = None
    ) -> Finding:
        return Finding(self.value, severity, message, advice, evidence or {})

    def info(self, message: str, advice: str, evidence: dict[str, Any] | None = None) -> Finding:
        return self.finding("info", message, advice, evidence)

    def warning(self, message: str, advice: str, evidence: dict[str, Any] | None = None) -> Finding:
        return self.finding("warning", message, advice, evidence)

    def error(self, message: str, advice: str, evidence: dict[str, Any] | None = None) -> Finding:
        return self.finding("error", message, advice, evidence)

    # fmt: off
    MISMATCH = ("mismatch", Topic.ANSWERS, "bench profile",
        "The variant gives another answer than the baseline. In `bench` it gets no verdict.",
        "Fix the variant. If the difference is expected, set `--rtol` or `--atol`, or declare `differs`.")
    DIFFERS = ("differs", Topic.ANSWERS, "bench profile",
        "The variant or its baseline is declared to give another answer. The finding has the measured error.",
        "Remember that the two times are not for the same problem.")
    UNCONFIRMED = ("unconfirmed", Topic.ANSWERS, "bench profile",
        "Nothing wrong was seen, but the check could not have caught a wrong variant.",
        "Remove the cause that the finding names, and run again.")
    RANDOM = ("random", Topic.ANSWERS, "bench",
        "The step draws random numbers. As a warning, it means that outputs could not be compared exactly.",
        "For an exact check, draw the numbers in setup, from seeded generators.")
    ILL_CONDITIONED = ("ill_conditioned", Topic.ANSWERS, "bench profile",
        "The answers differ, but rounding alone moves the baseline's about as much.",
        "For a sharper check, scale the weights, give `tg.Step` a `reset`, or set `--rtol`.")
    CHANGING_STATE = ("changing_state", Topic.ANSWERS, "bench",
        "In `tg.compare`, the baseline's outputs change on each call, and its state cannot be restored.",
        "Give `tg.Step` a `reset`, or use `tg.bench`, which sets up each variant in its own process.")
    CHECKED_EARLY_ONLY = ("checked_early_only", Topic.ANSWERS, "bench profile",
        "The outputs change on each call, so only the first calls were compared.",
        "Give `tg.Step` a `reset`, and they are compared after warm-up too.")
    NO_OUTPUT = ("no_output", Topic.ANSWERS, "bench profile",
        "The step returns nothing to compare.",
        "Return the outputs or the loss, or give `tg.Step` a `result` function.")
    UNCHECKED_OUTPUT = ("unchecked_output", Topic.ANSWERS, "bench profile",
        "Part of what the step returns could not be compared.",
        "Return tensors or numbers, or give `tg.Step` a `result` function.")
    ZERO_OUTPUT = ("zero_output", Topic.ANSWERS, "bench profile",
        "An output is all zero, so agreement there proves little.",
        "Scale the inputs or weights, or give `tg.Step` a `reset`.")
    NON_FINITE_OUTPUT = ("non_finite_output", Topic.ANSWERS, "bench profile",
        "An output holds NaN or infinity. Agreement there proves little, and the speed can differ too.",
        "Scale the inputs or weights, or give `tg.Step` a `reset`.")

    EAGER_FALLBACK = ("eager_fallback", Topic.COMPILING, "bench profile",
        "Code that was meant to be compiled ran as eager code.",
        "Run with `TORCH_LOGS=recompiles,graph_breaks` and `--verbose`, or compile with `fullgraph=True`.")
    GRAPH_BREAKS = ("graph_breaks", Topic.COMPILING, "bench profile estimate",
        "Graph breaks left part of the compiled code eager.",
        "Compile with `fullgraph=True`, which raises an error with the details of a break.")
    RECOMPILED = ("recompiled", Topic.COMPILING, "bench profile",
        "The step compiled again during timing, so some samples include compilation.",
        "Keep shapes and Python values fixed, compile with `dynamic=True`, or raise `--warmup`.")
    COMPILE_CACHED = ("compile_cached", Topic.COMPILING, "bench",
        "The first call used Inductor's disk cache. Without it, compiling takes more calls to repay.",
        "Point `TORCHINDUCTOR_CACHE_DIR` at an empty folder to see the full cost.")

    NOISY = ("noisy", Topic.TIMING, "bench diff estimate calibrate",
        "Times varied too much to decide a verdict or a gate, or to fit a calibration well.",
        "Close other programs and run again. For a verdict or a gate, raise `--rounds`.")
    NEVER_LEVELLED = ("never_levelled", Topic.TIMING, "bench profile",
        "Times were still rising or falling when warm-up ended.",
        "Raise `--warmup` or `--max-warmup`. If the step changes its own cost, give it a `reset`.")
    UNEVEN = ("uneven", Topic.TIMING, "bench profile",
        "A few slow samples put the mean over 25% above the median. Verdicts compare medians.",
        "If the step does periodic work, make one call cover a whole period.")
    BUSY_MACHINE = ("busy_machine", Topic.TIMING, "bench profile",
        "Other programs left fewer CPUs free than the step has threads.",
        "Close them, or use fewer `--threads`.")
    BUSY_DEVICE = ("busy_device", Topic.TIMING, "bench profile",
        "Another program uses the GPU, so the times include waiting for it.",
        "Stop that program, or choose a free GPU with `--device`.")
    THROTTLED = ("throttled", Topic.TIMING, "bench profile",
        "The GPU ran below its clocks because of heat or its power limit.",
        "A long run may be throttled alike. For steady times, lock a lower clock with `nvidia-smi -lgc`.")
    PAGE_FAULTS = ("page_faults", Topic.TIMING, "bench",
        "Page faults from the memory allocator take 10% of the time or more, or would in a short script.",
        "Raise glibc's `MALLOC_*` thresholds as the finding says, or compare with `--fresh-allocator`.")
    ALTERNATING_ROUNDS = ("alternating_rounds", Topic.TIMING, "bench",
        "The variants did not fit in memory together. They ran one at a time, so intervals are wider.",
        "Raise `--rounds` to narrow the intervals.")
    SETTINGS_DIFFER = ("settings_differ", Topic.TIMING, "bench profile",
        "The workload changed a setting, such as TF32 or the number of threads.",
        "Check that this is intended.")
    OTHER_DEVICE = ("other_device", Topic.TIMING, "bench profile",
        "The workload put itself on a device that was not asked for. It was synchronised and measured.",
        "Pass that device as `--device`.")
    DEVICE_UNUSED = ("device_unused", Topic.TIMING, "bench profile",
        "Nothing was allocated on the chosen device, so the time is the CPU's.",
        "Give the workload a `device` parameter, and use it.")

    FAILED = ("failed", Topic.NO_RESULT, "bench profile estimate",
        "The case raised an error, exited, crashed, ran out of memory or timed out.",
        "Read the cause and the traceback. Raise `tg.Skip` in setup for a case that cannot run.")
    SKIPPED = ("skipped", Topic.NO_RESULT, "bench profile estimate",
        "The case was left out, usually because the workload raised `tg.Skip`.",
        "Nothing, if the reason is the one that you expect.")
    NO_BASELINE = ("no_baseline", Topic.NO_RESULT, "bench profile",
        "The baseline gave no result, so this variant is unchecked and has no verdict.",
        "Fix the baseline, or put another variant first with `--set`.")
    NO_PEAK_MEMORY = ("no_peak_memory", Topic.NO_RESULT, "bench tune",
        "The case was timed, but its peak memory could not be measured.",
        "On the CPU the peak is read through torch's profiler, so the step must not start one.")
    POINT_LOST = ("point_lost", Topic.NO_RESULT, "bench",
        "The cluster's executor gave up on a point.",
        "Run again with `--resume` to measure what is missing.")

    DISTORTED = ("distorted", Topic.PROFILES, "profile",
        "The profiler made the step over 20% longer, so small operators look dearer than they are.",
        "Trust the explanation and the rates, which allow for it, over the operator and module tables.")
    DRIFTED = ("drifted", Topic.PROFILES, "profile",
        "The machine's speed changed during the run.",
        "In the tables, trust shares more than times or rates.")
    UNEXPLAINED = ("unexplained", Topic.PROFILES, "profile",
        "Over a quarter of the gap between two variants has no known cause.",
        "Raise `--rounds` and `--budget`, and close other programs.")
    UNPAIRED = ("unpaired", Topic.PROFILES, "profile",
        "The variants did not fit in memory together, so the machine's drift is mixed into the causes.",
        "Raise `--rounds` to average it out.")
    FIRST_RANK_ONLY = ("first_rank_only", Topic.PROFILES, "profile",
        "With `--ranks`, a workload's time is the slowest rank's and its tables are the first rank's.",
        "Profile it as a script, with `--script`, to see every rank.")
    EMPTY_CAPTURE = ("empty_capture", Topic.PROFILES, "profile",
        "The step ran no operator that the profiler saw.",
        "Call torch in the thread that calls the step. Other threads are not recorded.")
    NO_BASELINE_CAPTURE = ("no_baseline_capture", Topic.PROFILES, "profile",
        "The baseline could not be profiled, so this variant has no explanation.",
        "Put another variant first with `--set`.")
    COMPILED_MODULES = ("compiled_modules", Topic.PROFILES, "profile",
        "Modules inside compiled code are not called, so their time goes to the module around them.",
        "Compile each block by itself to see them apart.")
    MODULES_UNTRACKED = ("modules_untracked", Topic.PROFILES, "profile",
        "Marking modules would have made the step compile again, so they were not marked.",
        "Profile the eager variant for time per module.")
    NO_LIMITS = ("no_limits", Topic.PROFILES, "profile",
        "The device's peak rates are not known, so operators have no bounds.",
        "Run `torchgauge calibrate`, or name a device with `--limits`.")
    STALE_LIMITS = ("stale_limits", Topic.PROFILES, "profile",
        "The bounds come from a calibration that no longer matches this machine.",
        "Run `torchgauge calibrate` with the same `--device` and `--threads`.")
    TIMED_AFTER_CAPTURE = ("timed_after_capture", Topic.PROFILES, "profile",
        "`tg.profiling` took the unprofiled time from steps after the capture, which can stay slower.",
        "Pass `warmup=5` or so, to time steps before the capture.")
    NO_UNPROFILED_TIME = ("no_unprofiled_time", Topic.PROFILES, "profile",
        "`tg.profiling` timed no step outside the capture, so the profiler's distortion is not known.",
        "Pass `warmup=5` or so, to time steps before the capture.")

    INPUT_WAIT = ("input_wait", Topic.TRACE_TIME, "trace profile",
        "Waiting for data takes 5% of the step or more.",
        "Load ahead in more worker processes, or make decoding and augmentation cheaper.")
    LAUNCH_BOUND = ("launch_bound", Topic.TRACE_TIME, "trace profile",
        "For 25% of the step or more, the device waits for the host to launch short kernels.",
        "Launch fewer, larger kernels: use CUDA graphs, fusion or a larger batch.")
    SYNCHRONISATION = ("synchronisation", Topic.TRACE_TIME, "trace profile",
        "Blocking calls leave the device idle for 5% of the step or more. It is `info` if they only block "
        "the host, for 10%.",
        "Keep `.item()`, `.cpu()`, printing and data-dependent shapes out of the step.")
    DEVICE_IDLE = ("device_idle", Topic.TRACE_TIME, "trace",
        "For half of the step or more, the device is idle while the host does other work.",
        "Warm up before the capture. Move that work to the device or out of the loop.")
    COPIES = ("copies", Topic.TRACE_TIME, "trace profile",
        "Transfers that no compute hides take 5% of the step or more, or all copies and casts take 15%.",
        "Keep one dtype and layout. Copy from pinned memory with `non_blocking=True`.")
    UNFUSED_POINTWISE = ("unfused_pointwise", Topic.TRACE_TIME, "trace profile",
        "Fusing each run of four or more pointwise operators could save 5% of the step or more.",
        "Use `torch.compile`, which fuses such runs.")
    MISALIGNED_MATMUL = ("misaligned_matmul", Topic.TRACE_TIME, "trace profile",
        "Slow kernels for matrices with unaligned rows take 5% of the step or more.",
        "Pad the size that the finding names, such as a vocabulary of 50257 to 50304.")
    LAYOUT_TRANSPOSES = ("layout_transposes", Topic.TRACE_TIME, "trace profile",
        "Conversions between NCHW and NHWC around convolutions take 5% of the step or more.",
        "Convert both the model and its input to `torch.channels_last`.")
    COMPILATION = ("compilation", Topic.TRACE_TIME, "trace profile",
        "Compilation takes 1% of the steps or more, so these are not steady-state times.",
        "Run a few steps before profiling. If it recurs, `TORCH_LOGS=recompiles` says why.")
    EXPOSED_COMMUNICATION = ("exposed_communication", Topic.TRACE_TIME, "trace profile estimate",
        "Collectives that no compute hides take 5% of the step or more, or 10% in an estimate.",
        "Look for a straggler in every rank's trace. Otherwise give each rank more work, or send less.")
    STRAGGLER = ("straggler", Topic.TRACE_TIME, "trace",
        "One rank is late in most steps, and the others wait for it.",
        "Run `torchgauge diff` on its trace and another rank's.")
    STRAGGLER_UNCLEAR = ("straggler_unclear", Topic.TRACE_TIME, "trace",
        "One rank differs, but there are too few steps or ranks to call it the straggler.",
        "Record several more steps, and pass every rank's trace.")
    UNFUSED_OPTIMIZER = ("unfused_optimizer", Topic.TRACE_TIME, "trace profile",
        "The optimizer makes several passes over the parameters, and one pass could save 15% of the step.",
        "Pass `fused=True`, or compile the optimizer's step if it has no such option.")
    MEMORY_GROWTH = ("memory_growth", Topic.TRACE_TIME, "trace profile",
        "Each step leaves tensors or its autograd graph behind, so memory will run out.",
        "Keep numbers from `.item()` in place of tensors, or empty the list that holds them.")
    MOSTLY_PADDING = ("mostly_padding", Topic.TRACE_TIME, "profile",
        "Over half of the positions in the batches are padding, and the model computes on them.",
        "Pad to each batch's longest item, batch items of like length, or pack them.")
    MANY_RECOMPILES = ("many_recompiles", Topic.TRACE_TIME, "profile",
        "A function was compiled again and again after the first step, as a shape or a value changed.",
        "Compile with `dynamic=True`, pad to a few fixed sizes, or pass a changing number as a tensor.")
    PYTHON_PAUSES = ("python_pauses", Topic.TRACE_TIME, "profile",
        "Long stretches of Python outside any operator take 15% of the step or more.",
        "If they prepare input, move them into a DataLoader with workers. Otherwise run them less often.")

    TRUNCATED = ("truncated", Topic.TRACE_FILES, "trace diff",
        "The file is cut off. Totals may be too low, and device events may be missing.",
        "Let the export finish before the job ends, or copy the file again.")
    REPAIRED = ("repaired", Topic.TRACE_FILES, "trace diff",
        "The file is damaged, and was mended as it was read. As a warning, it means that events were lost.",
        "`torchgauge trace --repair OUT` writes a copy that is valid JSON.")
    NO_EVENTS = ("no_events", Topic.TRACE_FILES, "trace",
        "The trace holds no operators, annotations or device work.",
        "Check that the code ran inside the profiler, and that its schedule reached an active step.")
    NO_STEPS = ("no_steps", Topic.TRACE_FILES, "trace diff",
        "No steps are marked, so the whole trace counts as one.",
        "Call the profiler's `step()` under a schedule, or name an annotation with `--step`.")
    NO_SHAPES = ("no_shapes", Topic.TRACE_FILES, "trace",
        "Operators cannot be grouped by shape, since the trace records none.",
        "Profile with `record_shapes=True`.")
    DEVICE_NOT_RECORDED = ("device_not_recorded", Topic.TRACE_FILES, "trace diff",
        "The trace has launches but no device events. The device's time is unknown, not zero.",
        "Profile with `ProfilerActivity.CUDA`, and check that CUPTI loads and has permission.")
    UNRECORDED_DEVICE_WORK = ("unrecorded_device_work", Topic.TRACE_FILES, "trace",
        "For 25% of the step or more, the host waits for a device on which the trace shows nothing.",
        "Check whether the profiler dropped events, or another process shares the device.")
    SKIPPED_FILE = ("skipped_file", Topic.TRACE_FILES, "trace",
        "A file in the folder could not be read as a trace.",
        "Nothing, unless it is a rank's trace. The finding says what is wrong with it.")
    UNRELATED_RANKS = ("unrelated_ranks", Topic.TRACE_FILES, "trace",
        "The ranks' traces do not seem to come from one run, so their collectives are not matched.",
        "Pass the traces of one run, or use `torchgauge diff` to compare two runs.")

    REGRESSION = ("regression", Topic.TRACE_DIFFS, "diff",
        "The later trace's step is slower by more than `--fail-above` allows.",
        "Read the explanation. If the steps vary by more than the change, profile more of them.")
    UNEVEN_REPEATS = ("uneven_repeats", Topic.TRACE_DIFFS, "diff",
        "One trace makes the same calls more often, so the two may hold different numbers of steps.",
        'Wrap each step in `torch.profiler.record_function("step")`.')
    UNLIKE_CAPTURES = ("unlike_captures", Topic.TRACE_DIFFS, "diff",
        "Only one trace has device events, so device time is set against host time.",
        "Profile both with the same activities.")

    BROKEN = ("broken", Topic.GATE, "diff",
        "A case now fails, or no longer agrees with its baseline.",
        "Open the later result with `torchgauge report` for the cause.")
    ANSWER_CHANGED = ("answer_changed", Topic.GATE, "diff",
        "A case gives another answer than it did in the earlier run.",
        "If that is intended, save the new result as the baseline.")
    ANSWERS_NOT_COMPARED = ("answers_not_compared", Topic.GATE, "diff",
        "A result has no fingerprint of its answer, or the runs differ in random numbers or rounding.",
        "Save a new baseline. Use the same seed and kind of device for both runs.")
    CASES_ADDED = ("cases_added", Topic.GATE, "diff",
        "The later run has cases with nothing to compare with.",
        "Save it as the next baseline.")
    CASES_LOST = ("cases_lost", Topic.GATE, "diff",
        "Cases of the earlier run are missing or skipped in the later one.",
        "Check that this is intended.")
    NOTHING_COMPARED = ("nothing_compared", Topic.GATE, "diff",
        "No case was timed in both runs.",
        "Compare two runs of the same workload.")
    INCOMPLETE = ("incomplete", Topic.GATE, "diff",
        "The later run did not finish.",
        "Finish it with `torchgauge bench --resume`.")
    ENVIRONMENT_DIFFERS = ("environment_differs", Topic.GATE, "diff",
        "The machines, libraries or options differ, so a change may not be the code's.",
        "Measure both versions on one machine, in the same way.")
    DRIFT_UNKNOWN = ("drift_unknown", Topic.GATE, "diff",
        "No reference kernels were timed, so the gate makes a fixed allowance for the machine's drift.",
        "Measure with `bench`. Neither `tg.compare` nor alternating rounds time those kernels.")

    VALUE_READ = ("value-read", Topic.CAPTURE, "estimate",
        "The step reads a number that depends on the data, and was given a stand-in.",
        "Nothing, if the number is only logged. If it steers the step, other data may cost more or less.")
    DATA_DEPENDENT = ("data-dependent", Topic.CAPTURE, "estimate",
        "A branch or a size depends on the data, and the estimate follows one outcome.",
        "Decide it with a constant or an axis, or compare with a real run using `--check`.")
    PRICED_AS_EAGER = ("priced-as-eager", Topic.CAPTURE, "estimate",
        "The variant uses TorchScript or a back end other than Inductor, and was priced as eager code.",
        "Measure it with `bench`.")
    NO_OPERATORS = ("no-operators", Topic.CAPTURE, "estimate",
        "The step runs no tensor operation, so there was nothing to price.",
        "Measure it with `bench`.")
    ASKED_ABOUT_GPU = ("asked-about-gpu", Topic.CAPTURE, "estimate",
        "The code asks about its GPU, and was answered for another of the GPUs named.",
        "If the answer changes what it runs, estimate each GPU by itself.")
    ASSUMED_ON_DEVICE = ("assumed-on-device", Topic.CAPTURE, "estimate",
        "The setup puts nothing on a GPU, so all its tensors were taken to be there.",
        "Give the workload a `device` parameter to choose what goes where.")
    MIXED_DEVICES = ("mixed-devices", Topic.CAPTURE, "estimate",
        "The step multiplies a tensor on the GPU with one on the CPU, which a real run would refuse.",
        "Move the model and its inputs to the device.")
    CUDA_ON_CPU = ("cuda-on-cpu", Topic.CAPTURE, "estimate",
        "The workload asks for CUDA, and was priced as if it all ran on the CPU.",
        "Name a GPU with `--device`.")
    SEVERAL_GPUS = ("several-gpus", Topic.CAPTURE, "estimate",
        "The workload uses several GPUs, and was priced as if on one.",
        "Estimate each GPU's share as a workload of its own.")
    COMPILER_MODELLED = ("compiler-modelled", Topic.CAPTURE, "estimate",
        "The compiled code was priced by Inductor's rules, without compiling it.",
        "`bench` on any machine lists the real graph breaks.")
    COMPILER_NOT_FOLLOWED = ("compiler-not-followed", Topic.CAPTURE, "estimate",
        "The compiled code has a setting, changing shapes or a pattern whose effect the estimate leaves out.",
        "Measure it with `bench` before you rely on the gain.")
    CUDA_GRAPHS_SKIPPED = ("cuda-graphs-skipped", Topic.CAPTURE, "estimate",
        "CUDA graphs were asked for, and torch would run some of the code without them.",
        "Keep the graph's tensors on the GPU, and make those that it changes buffers of the module.")
    PERIODIC_STEP = ("periodic-step", Topic.CAPTURE, "estimate",
        "The step's calls differ, as with gradient accumulation. Times are the mean of several calls, and "
        "the peak is their largest.",
        "Nothing, if those calls are typical. Otherwise make one step cover a whole period.")
    IDLE_OPTIMIZER = ("idle-optimizer", Topic.CAPTURE, "estimate",
        "An optimizer never stepped in the calls that were followed, so its state and its work are missing.",
        "If it steps only now and then, make one step cover a whole period.")

    UNPRICED = ("unpriced", Topic.PRICING, "estimate profile",
        "An operator has no formula. `estimate` prices it by its bytes alone, and `profile` gives no rates.",
        "Register a formula with `@tg.formula`, or estimate with `--method operators`.")
    UNSUPPORTED_DTYPE = ("unsupported-dtype", Topic.PRICING, "estimate",
        "The GPU has no matrix support for a dtype. Those products were priced at the float32 rate.",
        "Use a dtype that `torchgauge devices` lists for it, or another device.")
    HOST_BOUND = ("host-bound", Topic.PRICING, "estimate",
        "The GPU waits for the host for over 30% of the step, and hosts differ twofold in speed.",
        "Use a larger batch, `torch.compile` or CUDA graphs.")
    WORK_ON_HOST = ("work-on-host", Topic.PRICING, "estimate",
        "Over an eighth of a GPU step is work on CPU tensors, which is priced roughly.",
        "Check that the model and its inputs are moved to the device.")
    LITTLE_EVIDENCE = ("little-evidence", Topic.PRICING, "estimate",
        "For over a quarter of the step no measurement of this GPU exists, so the price follows other GPUs.",
        "The interval allows for this. To do better, run `torchgauge calibrate --device cuda` on such a GPU.")
    NOT_TIMED = ("not-timed", Topic.PRICING, "estimate",
        "With `--method operators`, an operator could not be run by itself, so the cost model priced it.",
        "Compare with a real run using `--check`.")
    NOT_CHECKED = ("not-checked", Topic.PRICING, "estimate",
        "With `--check`, the real run failed, or was left out for lack of memory.",
        "Check a smaller size, or run `bench` to see the failure in full.")
    COMPILING_PAYS = ("compiling-pays", Topic.PRICING, "estimate",
        "The compiled step is estimated to be faster than the same operators without the compiler.",
        "Compare `tg.eager` with `tg.compile` for the exact pair.")
    COMPILING_GAINS_LITTLE = ("compiling-gains-little", Topic.PRICING, "estimate",
        "The compiled step is estimated to be less than 5% faster than the same operators without the "
        "compiler, or slower.",
        "Measure both before paying for compilation. A step bound by the host may gain from "
        "`mode=\"reduce-overhead\"`.")
    NO_COMMUNICATION = ("no-communication", Topic.PRICING, "estimate",
        "With `--ranks`, the step sends nothing to other ranks, so it was priced as separate copies.",
        "If the code was written for one GPU, add `--parallel`.")
    RANKS_DIFFER = ("ranks-differ", Topic.PRICING, "estimate",
        "The last rank does more or less work than rank 0, or cannot be followed.",
        "Only rank 0 is priced, so give it the largest share of the work.")
    ASSUMED_LINKS = ("assumed-links", Topic.PRICING, "estimate",
        "The network, or the links inside a node, were assumed.",
        "Give `--network`, or set `link` and `link_gbs` in a device file.")
    ITEMS_ARE_STEPS = ("items-are-steps", Topic.PRICING, "estimate",
        "`--items` was given, and the step does not say how many items it handles, so each step counts as "
        "one.",
        "Return `tg.Step(step, items=...)`, or give `--items` the number of steps.")

    DOES_NOT_FIT = ("does-not-fit", Topic.MEMORY, "estimate",
        "The memory that the allocator must reserve is more than the device has for tensors.",
        "Use a smaller batch, checkpointing or lower precision. `--fit` finds the largest size that fits.")
    TIGHT_FIT = ("tight-fit", Topic.MEMORY, "estimate",
        "The allocator reserves over 90% of the device's memory, or must release its cache to make room.",
        "Leave some room, or set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.")
    NO_LARGEST = ("no-largest", Topic.MEMORY, "estimate",
        "With `--fit`, no value of the axis fits, or the peak does not grow with it.",
        "Try another axis or device.")
    FIT_CUT_SHORT = ("fit-cut-short", Topic.MEMORY, "estimate",
        "The search of `--fit` ended at an error in the workload, not for lack of memory.",
        "Try larger values yourself if the workload accepts only some, such as multiples of 8.")
    MEMORY_GROWS = ("memory-grows", Topic.MEMORY, "estimate",
        "Every step keeps more memory. The step does not fit if that fills the device within 1,000 steps, "
        "or those that `--items` takes.",
        "Keep numbers instead of tensors, move them to the CPU, or clear what holds them.")

    STALE_CALIBRATION = ("stale-calibration", Topic.DEVICES, "estimate",
        "The saved calibration no longer matched this machine, and has been made again.",
        "To keep another machine's calibration, give its file a name of its own.")
    DAMAGED_DEVICE = ("damaged-device", Topic.DEVICES, "devices",
        "A saved device file cannot be read.",
        "Mend or delete the file.")

    SCRIPT_STEPS = ("script_steps", Topic.SCRIPTS, "bench profile estimate",
        "How a script's steps were found, and what was left out of them.",
        "If that is not the step that you mean, name a function or a module with `--step`.")
    SHORT_SCRIPT = ("short_script", Topic.SCRIPTS, "bench profile",
        "The script ended before all the steps that were wanted, so the result rests on fewer.",
        "Give the script more steps or epochs. It is stopped as soon as it has been measured.")
    REGRESSED = ("regressed", Topic.SCRIPTS, "bench profile",
        "With `--refs` and `--fail-above`: a later revision is slower by more than that, fails, or gives "
        "another answer.",
        "`profile --refs` says where the time went.")
    GATE_PASSED = ("gate_passed", Topic.SCRIPTS, "bench profile",
        "With `--refs` and `--fail-above`: no later revision is surely slower by more than that.",
        "Nothing.")

    OVER_LIMIT = ("over_limit", Topic.TUNING, "tune",
        "No candidate fits in `--memory`. The result is the one with the least peak.",
        "Use a smaller batch with accumulation, a leaner optimizer, or several GPUs.")
    OUT_OF_TIME = ("out_of_time", Topic.TUNING, "tune",
        "Some candidates could not be judged within `--time`.",
        "Raise it. Compiled code is kept on disk, so a second run gets further.")
    TUNING_INTERRUPTED = ("tuning_interrupted", Topic.TUNING, "tune",
        "The search was interrupted. Its best so far has been checked, but not measured again.",
        "Paste the lines, and compare with `bench`.")
    ONLY_ESTIMATED = ("only_estimated", Topic.TUNING, "tune",
        "The GPU is not here, so candidates were ranked by estimates. Neither speed nor answers were "
        "checked.",
        "Tune on that GPU before you rely on the result.")
    PRECISION_LOWERED = ("precision_lowered", Topic.TUNING, "tune",
        "The result computes in a lower precision. The finding says how far the outputs moved.",
        "Watch a longer run, or leave such changes out with `--exact`.")
    NOT_PLANNED = ("not_planned", Topic.TUNING, "tune",
        "The step could not be captured, so checkpoints could not be planned. Every block was tried instead.",
        "`torchgauge estimate` says why.")
    BASELINE_CHECKPOINTED = ("baseline_checkpointed", Topic.TUNING, "tune",
        "The step runs out of memory, so candidates were held against it with every block checkpointed.",
        "Nothing.")
    STATISTICS_RECOMPUTED = ("statistics_recomputed", Topic.TUNING, "tune",
        "Batch norm inside a checkpoint updates its running statistics twice in each step.",
        "Training is the same. To keep evaluation so too, lower the momentum of those layers.")
    # fmt: on
