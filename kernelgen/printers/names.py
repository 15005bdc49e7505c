"""Names that mean nothing to C, to CUDA C++ or to their headers."""

import contextlib
import ctypes
import re
from collections.abc import Iterator

from kernelgen.compute.operator import identifier, unused

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
concept const const_cast consteval constexpr constinit continue decltype default defined delete do double dynamic_cast
else enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not
not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
""".split()
_PREDEFINED = """
linux unix i386 main errno stdin stdout stderr assert offsetof math_errhandling dim3 std stream status malloc free
abort memcpy memmove memset fprintf printf
""".split()
MATH_FUNCTIONS = "exp log tanh erf sqrt sin cos pow fabs floor ceil trunc rint".split()
_RESERVED = frozenset([*_KEYWORDS, *_PREDEFINED, *MATH_FUNCTIONS, *(f"{name}f" for name in MATH_FUNCTIONS)])
_PLAIN = re.compile(r"(?!kg_|cuda|omp_|(bf|[fiu])\d+(x|_|$)|[LP]_tmp)([a-z][a-z\d]*|[A-Z]\d*)(_[a-z\d]+)*(?<!_t)")


def entry_name(name: str) -> str:
    """A global name can also collide with any function of the C library, and an ordinary word may be one."""
    word = Names().of(name, name)
    return (
        f"{word}_"
        if any(hasattr(ctypes.CDLL(each), word) for each in ("libc.so.6", "libm.so.6")) or word in ("min", "max")
        else word
    )


class Names:
    """Gives variables and buffers unique identifiers that are not reserved."""

    def __init__(self, *taken: str) -> None:
        self._given: dict[object, str] = {}
        self._taken = set(taken)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The names that are given within it are free again afterwards."""
        before = dict(self._given), set(self._taken)
        yield
        self._given, self._taken = before

    def anew(self, thing: object, wanted: str) -> str:
        self._given.pop(thing, None)
        return self.of(thing, wanted)

    def of(self, thing: object, wanted: str) -> str:
        if thing not in self._given:
            word = identifier(wanted, "t")
            while (name := word if _PLAIN.fullmatch(word) and word not in _RESERVED else f"{word}_") in self._taken:
                word = unused(word, {each.rstrip("_") for each in self._taken})
            self._taken.add(self._given.setdefault(thing, name))
        return self._given[thing]
