"""Joining modules into one, on small made-up projects."""

import ast
import dataclasses
import inspect
import sys
import textwrap

import pytest
from cli_support import ROOT

from mixed_mla_cli.bundling.shorten import compact_code, shorten
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.sources import load_module

flatten = pytest.importorskip("mixed_mla_cli.bundling.flatten").flatten


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Takes submission.py, and other modules by path with __ for /. Returns the loaded bundle."""

    def make(submission, arch="gfx950", configs="", constants=None, **library):
        files = {"submission": tmp_path / "submission.py", "configs": tmp_path / "configs.py"}
        texts = {files["submission"]: submission, files["configs"]: configs}
        for name, text in library.items():
            texts[tmp_path / "mixed_mla" / f"{name.replace('__', '/').replace('init', '__init__')}.py"] = text
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"))
        source = flatten(files, tmp_path / "mixed_mla", arch, constants or {})
        (tmp_path / f"{arch}.py").write_text(source)
        monkeypatch.setitem(sys.modules, "bundle", None)  # removed afterwards
        module = load_module("bundle", tmp_path / f"{arch}.py")
        module.text = source
        return module

    return make


LOOPS = {
    "kernels__sm90__loop": "import decimal\nSM90_LOOP = decimal.Decimal(90)\nprint('sm90 loaded')",
    "kernels__gfx950": "GFX950_LOOP = 950",
    "kernels__sm90_like": "PORTABLE_LOOP = 0",
}
IMPORTS = """
from mixed_mla.kernels.gfx950 import GFX950_LOOP
from mixed_mla.kernels.sm90.loop import SM90_LOOP
from mixed_mla.kernels.sm90_like import PORTABLE_LOOP
"""


@pytest.mark.parametrize(
    ("expression", "on_gfx950", "on_sm90", "on_sm80"),
    [
        ("(SM90_LOOP, GFX950_LOOP, PORTABLE_LOOP)", (950, 0), (90, 0), (0,)),
        ("SM90_LOOP, GFX950_LOOP", (950,), (90,), ()),
        ("[('a', [-SM90_LOOP]), dict(SM90_LOOP=1).get('b')]", [None], [("a", [-90]), None], [None]),
        ("{'a': SM90_LOOP + 1, GFX950_LOOP: 'b'}", {950: "b"}, {"a": 91}, {}),
    ],
)
def test_a_registry_keeps_only_the_targets_entries(bundle, expression, on_gfx950, on_sm90, on_sm80):
    for arch, expected in (("gfx950", on_gfx950), ("sm90", on_sm90), ("sm80", on_sm80)):
        registry = f"{IMPORTS}LOOPS = {expression}\ndef unused():\n    return SM90_LOOP"
        module = bundle("from mixed_mla.registry import LOOPS\nRESULT = LOOPS", arch, registry=registry, **LOOPS)
        assert module.RESULT == expected
        assert ("decimal" in module.text) == ("sm90 loaded" in module.text) == (arch == "sm90")


def test_a_registry_inside_a_function_does_too(bundle):
    submission = f"def loops():\n{textwrap.indent(IMPORTS, '    ')}    return [SM90_LOOP, GFX950_LOOP, PORTABLE_LOOP]"
    assert bundle(submission, **LOOPS).loops() == [950, 0]


def test_any_other_use_of_another_architecture_is_refused(bundle):
    registry = IMPORTS + "ALL = [SM90_LOOP]\ndef unused():\n    return SM90_LOOP\ndef best():\n    return SM90_LOOP"
    with pytest.raises(CommandError, match=r"registry.py, line 8: expected SM90_LOOP only as an element .* for gfx950"):
        bundle("from mixed_mla.registry import best\nbest()", registry=registry, **LOOPS)


def test_a_module_that_a_function_imports_fails_there_and_spares_the_others(bundle):
    module = bundle(
        """
        def broken():
            from mixed_mla.broken import BROKEN
            return BROKEN

        def working():
            import absent_too
            from mixed_mla.working import WORKING

        def other():
            from mixed_mla.working import WORKING; return WORKING
        """,
        broken="from mixed_mla.base import BASE\nfrom mixed_mla.needy import NEEDY\nBROKEN = BASE + NEEDY",
        needy="import absent_package\nNEEDY = absent_package.VALUE",
        working="from mixed_mla.base import BASE\nWORKING = BASE + 1",
        base="BASE = 1",
    )
    assert module.other() == 2
    for function, missing in ((module.broken, "absent_package"), (module.working, "absent_too")):
        with pytest.raises(ModuleNotFoundError, match=missing):
            function()


def test_users_files_stay_as_written_and_the_library_keeps_only_what_runs(bundle):
    table = "\n# why\nfor key in (1, 2):  # how\n    best = TABLE[key] = used(key)\nSPARE = TABLE.pop(2)\n# end\n"
    module = bundle(
        "from configs import TABLE\nMODE: str | None = None  # mine\nOTHER = None\n",
        configs="from mixed_mla import TABLE, used\n" + table,
        constants={"MODE": "fast"},
        init="from mixed_mla.rows import TABLE, used\nfrom mixed_mla.api import call",
        api="call = print('gone')\nprint('gone')",
        rows='''
            """gone"""
            import math, os
            from typing import TYPE_CHECKING
            if TYPE_CHECKING:
                from mixed_mla.api import call
            TABLE: dict[int, int] = {}  # gone
            first = TABLE[0] = 5
            def register(function):
                TABLE[function.__name__] = 1
            @register
            def hook():
                """gone"""
            def gone():
                from mixed_mla.api import call
                return os.sep
            def used(gone: "call") -> int:
                return math.floor(gone)
        ''',
    )
    assert module.TABLE == {0: 5, "hook": 1, 1: 1} and (module.MODE, module.OTHER) == ("fast", None)
    assert table in module.text and 'MODE: str | None = "fast"  # mine' in module.text
    assert "gone" not in module.text and "import math\n" in module.text and "call" not in module.text


def test_annotations_that_are_read_stay(bundle):
    module = bundle(
        "from mixed_mla.code import Row, kernel, operator\nUSED = Row, kernel, operator",
        code="""
            import typing as tl
            from dataclasses import dataclass
            from functools import singledispatch
            from typing import Any, ClassVar
            Static = jit = lambda function: function
            @dataclass
            class Row:
                kinds: ClassVar[tuple] = ()
                size: int = 1
                def area(self, side: int) -> int: ...
            @jit
            def kernel(a: Any, b: Row, c: Static, d: float) -> Any:
                e: Static = 1
            @singledispatch
            def operator(a: int) -> int: ...
        """,
    )
    assert [field.name for field in dataclasses.fields(module.Row)] == ["size"] and not module.Row.area.__annotations__
    assert list(module.kernel.__annotations__) == ["c", "d"] and "e:Static" in inspect.getsource(module.kernel)
    assert module.operator.__annotations__ == {"a": int, "return": int}


@pytest.mark.parametrize(
    ("submission", "complaint"),
    [
        ("from mixed_mla.kernels import gfx950\ngfx950.X", "line 1: expected a name that mixed_mla.kernels defines"),
        ("def f():\n    from mixed_mla.words import A\n    A = A or 1", "line 3: expected another name, got A"),
        ("from mixed_mla.words import A, f\nf(A)", "words.py, line 4: the runner refuses the letters"),
        ("from mixed_mla.words import *", "line 1: expected `from MODULE import NAME`"),
    ],
)
def test_what_one_namespace_cannot_hold_is_refused(bundle, submission, complaint):
    words = "# A stream in a comment is dropped.\nA = 1\ndef f(x):\n    return x.Stream"
    with pytest.raises(CommandError, match=complaint):
        bundle(submission, words=words, kernels__init="", kernels__gfx950="X = 1")


@pytest.mark.parametrize(
    "code",
    [
        "x = t'{1}'",
        "try: pass\nexcept KeyError, OSError: pass",
        "def f[T = int](): pass",
        "lazy import math",
        "x = [*each for each in ()]",
        "x = {**each for each in ()}",
    ],
)
def test_syntax_that_the_runners_python_lacks_is_refused(bundle, code):
    with pytest.raises(CommandError, match=r"submission.py, line [23]: (expected code for the runner's|SyntaxError)"):
        bundle(f"import os\n{code}")


@pytest.mark.parametrize(
    "code",
    [
        "def f(x: list[Late]): pass\nclass Late: pass",
        "class Late:\n    def copy(self) -> Late: pass",
        "class A:\n    Late = int\nx: Late = 1",
        "if TYPE_CHECKING:\n    from decimal import Decimal as Late\ndef f(*, x: Late): pass",
        "def f[Late](x: Late): pass\ntry:\n    async def g(*x: Late): pass\nfinally: pass",
    ],
)
def test_an_annotation_that_must_be_lazy_is_refused(bundle, code):
    with pytest.raises(CommandError, match=r"submission.py, line \d: expected the annotation in quotes.* Late is not"):
        bundle(f"from typing import TYPE_CHECKING\n{code}")


def test_annotations_that_the_runners_python_can_evaluate_are_taken(bundle):
    module = bundle(
        """
        import os.path
        type Sizes = list[Late]
        class Late[T]:
            Size = int
            size: Size
            def copy[U](self, path: os.PathLike, sizes: Sizes, pair: tuple[T, U]) -> "Late":
                unread: Absent = 1
                return unread
        """
    )
    assert module.Late().copy(1, 2, 3) == 1


def test_compacting_changes_no_meaning():
    awkward = r"""
def f(a, b=-1, *c, d=lambda: 0):
    text = f"{a + 1 : >{b}} µ , {{ x }}\n    {f'{a, b}'!r}" + "a\n    b , c" + "µ" + "é"
    return 1 .real, 1 if a else -a, a[1:, ::2], a * -b, a - -b, not (a or b), a < -b, [*c], ...
"""
    for source in (awkward, *(path.read_text() for path in (ROOT / "mixed_mla").rglob("*.py"))):
        shorten(tree := ast.parse(source), classes=())
        for node in tree.body:
            assert ast.unparse(ast.parse(compact_code(node))) == ast.unparse(node)
    assert compact_code(ast.parse("if a:\n    b = c(1, 2) + 3").body[0]) == "if a:\n b=c(1,2)+3"


def test_the_first_failure_is_the_one_raised(bundle):
    module = bundle(
        "def f():\n    from mixed_mla.a import A\n    return A\ndef g():\n    from mixed_mla.base import BASE",
        a="from mixed_mla.base import BASE\nA = BASE",
        base="import absent_package\nBASE = absent_package.VALUE",
    )
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        module.f()


def test_globals_overloads_and_postponed_annotations_keep_their_meaning(bundle):
    module = bundle(
        "from __future__ import annotations\nfrom mixed_mla.count import count\ndef f() -> Later: return count()",
        count="""
            from typing import overload
            calls = 0
            @overload
            def count(step: int) -> int: ...
            def count(step=1):
                global calls
                calls += step
                return calls
        """,
    )
    assert (module.f(), module.f()) == (1, 2) and "overload" not in module.text


def test_variables_get_one_letter_unless_their_names_matter(bundle):
    library = """
        import math
        a = 100

        def f(plain, keyword=1, quoted=2, *rest):
            total = [max for max in (plain, *rest)]
            def inner(shift):
                return max(total) + shift + a
            try:
                return inner(keyword * quoted) + math.floor(plain)
            except TypeError as problem:
                return type(problem)

        def g(seen):
            return locals()

        class C:
            size = 5
            def method(self, size=size):
                return size
    """
    submission = "from mixed_mla.lib import C, f, g\nx = f(1, keyword=3, **{'quoted': 4}), f(None), g(1), C().method()"
    module = bundle(submission, lib=library)
    assert module.x == (114, TypeError, {"seen": 1}, 5)
    assert list(inspect.signature(module.f).parameters) == ["b", "keyword", "quoted", "c"]
    assert "total" not in module.text


def test_renaming_does_not_hide_the_banned_letters(bundle):
    with pytest.raises(CommandError, match="lib.py, line 1: the runner refuses the letters"):
        bundle("from mixed_mla.lib import f\nf(1)", lib="def f(stream):\n    return stream")
