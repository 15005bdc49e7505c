"""The 25 features by which a policy sees a kernel."""

from collections import Counter

from ptxopt.syntax import Function, Instruction, Variable

# In the order of a policy's inputs.
NAMES = """
    n_instructions n_ld_global n_st_global n_fma n_ld_param n_prefetch n_branch n_ld_global_vec n_st_global_vec
    vec_ld_ratio vec_st_ratio n_cache_hint_ld n_cache_hint_st hint_ld_ratio hint_st_ratio load_ratio store_ratio
    fma_ratio compute_ratio mem_ratio compute_to_mem total_regs n_f32_regs n_b64_regs maxnreg
""".split()
CACHE_OPERATORS = frozenset(("ca", "cg", "cs", "lu", "cv", "wb", "wt"))
_VECTORS = frozenset(("v2", "v4", "v8"))


def features(kernel: Function) -> dict[str, int | float]:
    """In the order of `NAMES`. They count the kernel's own body, not the functions that it calls."""
    assert kernel.scope is not None
    count: Counter[str] = Counter()
    registers: Counter[str | None] = Counter()
    for statement in kernel.scope.statements():
        if isinstance(statement, Variable) and statement.space == "reg":
            registers[statement.type] += 1 if statement.count is None else statement.count
        elif isinstance(statement, Instruction):
            opcode, modifiers = statement.opcode, statement.modifiers
            count[opcode] += 1
            count["all"] += opcode not in ("bra", "brx", "ret", "exit")
            count["ld param"] += opcode == "ld" and any(word.startswith("param") for word in modifiers)
            if opcode in ("ld", "st") and "global" in modifiers:
                count[f"{opcode} global"] += 1
                count[f"{opcode} vector"] += not _VECTORS.isdisjoint(modifiers)
                count[f"{opcode} hint"] += not CACHE_OPERATORS.isdisjoint(modifiers)
    loads, stores, everything = count["ld global"], count["st global"], count["all"]
    compute, budget = count["fma"] + count["mul"] + count["add"], kernel.directive("maxnreg")

    def ratio(part: int, whole: int) -> float:
        return round(part / (whole or 1), 4)

    return {
        "n_instructions": everything,
        "n_ld_global": loads,
        "n_st_global": stores,
        "n_fma": count["fma"],
        "n_ld_param": count["ld param"],
        "n_prefetch": count["prefetch"],
        "n_branch": count["bra"] + count["brx"],
        "n_ld_global_vec": count["ld vector"],
        "n_st_global_vec": count["st vector"],
        "vec_ld_ratio": ratio(count["ld vector"], loads),
        "vec_st_ratio": ratio(count["st vector"], stores),
        "n_cache_hint_ld": count["ld hint"],
        "n_cache_hint_st": count["st hint"],
        "hint_ld_ratio": ratio(count["ld hint"], loads),
        "hint_st_ratio": ratio(count["st hint"], stores),
        "load_ratio": ratio(loads, everything),
        "store_ratio": ratio(stores, everything),
        "fma_ratio": ratio(count["fma"], everything),
        "compute_ratio": ratio(compute, everything),
        "mem_ratio": ratio(loads + stores, everything),
        "compute_to_mem": ratio(compute, loads + stores),
        "total_regs": registers.total(),
        "n_f32_regs": registers["f32"],
        "n_b64_regs": registers["b64"],
        "maxnreg": budget.numbers[0] if budget and budget.text else 0,
    }
