"""Which lines of generated C++ may leave a loop."""

import re

from ranger_compiled.engine.hoist import hoist


def nest(*body):
    return "\n".join(
        [
            "#pragma omp for",
            "for(int64_t x0=0; x0<ks0; x0+=1)",
            "{",
            "    #pragma GCC ivdep",
            "    for(int64_t x1=0; x1<ks1; x1+=1)",
            "    {",
            "        for(int64_t x2=0; x2<ks2; x2+=16)",
            "        {",
            *(" " * 12 + line for line in body),
            "        }",
            "    }",
            "}",
        ]
    )


def levels(source):
    """Return the statements by how many loops are around them."""
    found = {1: [], 2: [], 3: []}
    for line in source.splitlines():
        if line.endswith(";"):
            found[(len(line) - len(line.lstrip())) // 4].append(line.strip())
    return found


def test_each_line_goes_as_far_out_as_what_it_reads():
    source = hoist(
        nest(
            "auto tmp0 = in_ptr0[x0];",
            "auto tmp1 = tmp0 + x1;",
            "auto tmp2 = in_ptr1[tmp1 + x2];",
            "auto tmp3 = tmp2 * tmp0;",
            "tmp_acc0 = tmp_acc0 + tmp3;",
        )
    )
    assert levels(source) == {
        1: ["auto fixed3 = in_ptr0[x0];"],
        2: ["auto fixed4 = fixed3 + x1;"],
        3: [
            "auto tmp2 = in_ptr1[fixed4 + x2];",
            "auto tmp3 = tmp2 * fixed3;",
            "tmp_acc0 = tmp_acc0 + tmp3;",
        ],
    }
    assert "#pragma GCC ivdep\n    for(" in source


def test_a_rows_sum_is_read_after_it_is_written_and_an_accumulator_stays():
    found = levels(hoist(nest("auto tmp0 = out_ptr0[x0];", "auto tmp1 = tmp_acc0 + 1;")))
    assert found == {1: [], 2: ["auto fixed3 = out_ptr0[x0];"], 3: ["auto tmp1 = tmp_acc0 + 1;"]}


def test_a_name_that_a_loops_tail_reuses_gets_its_new_meaning():
    for declaration in ("auto tmp0 = in_ptr1[x2];", "Vec<float, 2> tmp0 = 0;", "auto tmp0 = [&]"):
        source = hoist(nest("auto tmp0 = in_ptr0[x0];", declaration, "auto tmp1 = f(tmp0);"))
        assert declaration in source
        assert levels(source)[3][-1] == "auto tmp1 = f(tmp0);"


def test_nothing_leaves_a_scope_that_is_not_understood():
    for opening in ("for (long i = 0; i < 16; i++)", "auto tmp9 = [&]"):
        inside = opening, "{", "    auto tmp0 = in_ptr1[i];", "}"
        source = hoist(nest(*inside, "auto tmp1 = in_out_ptr0[x0];", "auto tmp2 = in_ptr0[x0];"))
        assert re.findall(r"auto fixed\d+ = (.*)", source) == ["in_ptr0[x0];"]


def test_other_source_is_left_alone():
    source = "def kernel(x0):\n\n    tmp0 = tl.load(in_ptr0 + x0)\n    for r0 in range(3):\n"
    assert hoist(source) == source
