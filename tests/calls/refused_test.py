"""usage: refused_test.py BUILD_DIRECTORY

Each wrong use of a procedure or an op gives one compile error, which says what is right.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

WRONG = {
    'constexpr co::Procedure<int(char*)> pointer{"pointer"};': "a value is a number",
    "co::encode(std::vector<std::mutex*>());": "a value is a number",
    "device.call(twice);": "one argument for each parameter",
    'pool.submit(twice, "text");': "each argument must convert",
    "ops.add(twice, [](std::string) { return 1; });": "the body of a procedure",
    'device.run("Add", device.put({}), 2);': "a number is no input",
    'device.run("Neg", device.variable("w"));': "pass variable.read()",
    'device.run("Load", "path");': "an op's arguments are",
    'co::attr("value", co::Tensor());': "a tensor or a handle is an input",
    'co::LocalOps().run("Neg", device.put({}));': "a local op's arguments",
    "co::Tensor::adopt(std::vector<bool>());": "packs its bits",
}
SOURCE = """#include <coterie/coterie.hpp>
namespace co = coterie;
constexpr co::Procedure<int(int)> twice{"twice"};
void wrong(co::Device device, co::Pool pool, co::Registry ops) {
%s
}"""

build = Path(sys.argv[1])
entry = next(
    each for each in json.loads((build / "compile_commands.json").read_text()) if "pool_worker" in each["output"]
)
words = shlex.split(entry["command"])
command = [*words[: words.index("-MD")], "-w", "-fdiagnostics-color=never", "-fsyntax-only", "-xc++", "-"]
said = subprocess.run(command, input=SOURCE % "\n".join(WRONG), cwd=build, capture_output=True, text=True).stderr
errors = [line for line in said.splitlines() if "error:" in line]
assert len(errors) == len(WRONG), said
for advice in set(WRONG.values()):
    assert sum(advice in error for error in errors) == list(WRONG.values()).count(advice), said
assert len(said.splitlines()) < 25 * len(WRONG), said
