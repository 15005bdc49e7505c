"""Whether a batch may stay symbolic. ONNX Runtime on the whole batch is the judge."""

import numpy as np
import onnx
import pytest
from onnx import parser

from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.graph.nodes import ModelError
from kernelgen.machine import Cpu
from tests.fuzz import batches, graphs
from tests.support import networks

PRELUDE = """
    zero=Constant<value_int=0>() one=Constant<value_int=1>() four=Constant<value_int=4>() fifty=Constant<value_int=50>()
    first=Constant<value_ints=[0]>() second=Constant<value_ints=[1]>() rest=Constant<value_ints=[-1]>()
    ten=Constant<value_float=10.0>() shape=Shape(x) n=Gather(shape,zero) ns=Unsqueeze(n,first) rows=Range(zero,n,one)
"""


def saved(folder, body):
    model = parser.parse_model(f'<ir_version:10,opset_import:["":20]> g(float[N,4] x)=>(y) {{{PRELUDE}{body}}}')
    onnx.save(model, path := folder / "m.onnx")
    return path


MEETING = {
    "a peak that small data hides": "a=Abs(x) m=ReduceMax(a) s=Max(m,ten) y=Div(x,s)",
    "a condition on the peak": "m=ReduceMax(x) c=Greater(m,ten) d=Div(x,ten) y=Where(c,d,x)",
    "a faint mean": "m=ReduceMean(x,first) e=Constant<value_float=1e-9>() f=Mul(m,e) y=Add(x,f)",
    "a large batch": "c=Greater(n,fifty) d=Neg(x) y=Where(c,d,x)",
    "one size of batch": "c=Equal(n,fifty) d=Neg(x) y=Where(c,d,x)",
    "a branch": "c=Less(n,fifty) y=If(c)<then_branch=a()=>(p){p=Relu(x)},else_branch=b()=>(q){q=Neg(x)}>",
    "a size with a floor": "m=Max(n,fifty) f=Cast<to=1>(m) y=Div(x,f)",
    "a quotient of the size": "m=Div(n,fifty) f=Cast<to=1>(m) y=Add(x,f)",
    "a bound from the size": "f=Cast<to=1>(n) y=Clip(x,,f)",
    "the size as an output": "y=Identity(shape)",
    "the first samples": "e=Constant<value_ints=[5000000]>() y=Slice(x,first,e,first)",
    "the last samples": "s=Constant<value_ints=[-50]>() e=Constant<value_ints=[9999999999]>() y=Slice(x,s,e,first)",
    "a far diagonal": "k=Neg(fifty) y=Trilu(x,k)",
    "the samples' numbers": "c=Less(rows,fifty) u=Unsqueeze(c,second) d=Neg(x) y=Where(u,x,d)",
    "their remainders": "r=Mod(rows,fifty) y=Gather(x,r)",
    "rows chosen by data": "i=ArgMin<axis=1,keepdims=0>(x) y=Gather(x,i)",
    "an offset without bounds": "m=ReduceMax<keepdims=0>(x,second) i=Cast<to=7>(m) o=Mul(rows,four) p=Add(o,i)"
    " f=Reshape(x,rest) y=Gather(f,p)",
    "a shifted half": "d=Neg(x) c=Concat<axis=0>(x,d) e=Add(ns,second) y=Slice(c,second,e,first)",
    "an axis that Squeeze shifts": "u=Unsqueeze(x,rest) s=Squeeze(u) p=Softmax<axis=0>(s) y=Reshape(p,shape)",
}
APART = {
    "a shape that is put together": "s=Concat<axis=0>(ns,rest,second) r=Reshape(x,s) y=Softmax<axis=1>(r)",
    "a count of elements": "p=ReduceProd(shape) f=Reshape(x,p) r=Relu(f) w=Div(p,ns)"
    " s=Concat<axis=0>(ns,w) y=Reshape(r,s)",
    "an expanded token": "t=Concat<axis=0>(ns,rest) o=Mul(second,rest) c=Equal(t,o) s=Where(c,second,t) e=Expand(ten,s)"
    " w=Sin(e) y=Concat<axis=1>(w,x)",
    "a fill in the samples' own order": "t=Transpose(x) f=Reshape(t,rest) s=Shape(f) z=ConstantOfShape(s) m=Max(f,z)"
    " b=Shape(t) r=Reshape(m,b) y=Transpose(r)",
    "the root of another size": "f=Cast<to=1>(shape) r=Sqrt(f) w=Gather(r,one) y=Div(x,w)",
    "a batch of at least one": "m=Max(ns,second) s=Concat<axis=0>(m,rest) y=Reshape(x,s)",
    "a slice to the end": "e=Constant<value_ints=[2147483647]>() y=Slice(x,first,e,first)",
    "two passes in one": "d=Neg(x) c=Concat<axis=0>(x,d) s=Softmax(c) a,b=Split<num_outputs=2>(s) y=Sub(a,b)",
    "a batch across two axes": "s=Constant<value_ints=[2,-1]>() r=Reshape(x,s) e=Exp(r) y=Reshape(e,shape)",
    "a squeezed batch": "s=Squeeze(x) p=Softmax(s) y=Reshape(p,shape)",
    "each sample's own row": "y=Gather(x,rows)",
    "its peak by a flat offset": "i=ArgMax<axis=1,keepdims=0>(x) o=Mul(rows,four) p=Add(o,i)"
    " f=Reshape(x,rest) y=Gather(f,p)",
    "its peak by a pair": "i=ArgMax<axis=1>(x) r=Unsqueeze(rows,second) p=Concat<axis=1>(r,i) y=GatherND(x,p)",
}


@pytest.mark.parametrize("kind", MEETING)
def test_a_result_that_depends_on_the_batch_is_not_sliced(kind, tmp_path):
    path = saved(tmp_path, MEETING[kind])
    with pytest.raises(ModelError, match="cannot be run in slices"):
        Network(CompileOptions(path, tmp_path, batches=(1,)))
    Network(CompileOptions(path, tmp_path, dims={"N": 5}))


@pytest.mark.parametrize("kind", APART)
def test_samples_that_stay_apart_run_one_at_a_time(kind, tmp_path):
    network = Network(CompileOptions(path := saved(tmp_path, APART[kind]), tmp_path))
    x = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    alone = [graphs.interpreted(network.flow(1, 2), 2, Cpu(), {}, each[None])[0] for each in x]
    networks.require_agreement(path, {"x": x}, np.concatenate(alone))


@pytest.mark.parametrize("element", ["x[n, c] / x.shape[0]", "kg.where(n < 100, x[n, c], 0)", "x[0, c]"])
def test_a_custom_formula_is_examined_too(element, tmp_path):
    custom, net = tmp_path / "custom.py", networks.Net()
    custom.write_text(f"import kernelgen as kg\ndef Own(x): return kg.compute(x.shape, lambda n, c: {element})")
    path = net.save(tmp_path / "m.onnx", net.op("Own", net.input("x", ["N", 4]), domain="ours", name="mine"))
    with pytest.raises(ModelError, match="through the node 'mine'"):
        Network(CompileOptions(path, tmp_path, custom=(custom,), batches=(1,)))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_is_accepted_just_if_its_samples_stay_apart(seed, tmp_path):
    is_accepted, are_apart = batches.verdicts(seed, tmp_path)
    assert is_accepted == are_apart
