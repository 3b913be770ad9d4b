"""A Ray driver in a pod that runs code sent by a test, one snippet at a time."""

import json
import subprocess
import textwrap

_REPLY_DELIMITER = "\x1e"
_PROGRAM = f"""
import ast, json, os, sys, time, traceback
import ray
ray.init(address="auto", log_to_driver=False)
scope = dict(os=os, ray=ray, time=time)
for line in sys.stdin:
    try:
        body = ast.parse(json.loads(line)).body
        last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.parse("None", mode="eval").body
        exec(compile(ast.Module(body, []), "step", "exec"), scope)
        reply = json.dumps(dict(value=eval(compile(ast.Expression(last), "step", "eval"), scope)), default=str)
    except Exception:
        reply = json.dumps(dict(error=traceback.format_exc()))
    print({_REPLY_DELIMITER!r} + reply, flush=True)
"""


class RemoteDriver:
    """`driver("x = f.remote(); ray.get(x)")` runs the code and returns its last expression, passed as JSON."""

    def __init__(self, cluster, namespace, pod):
        argv = [*cluster.kubectl_argv, "exec", "-i", "-n", namespace, pod, "--", "python", "-c", _PROGRAM]
        self._process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        self.close(timeout=0 if exception_type else 30)

    def __call__(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self._process.stdin, flush=True)
        output_lines = []
        for line in self._process.stdout:
            if _REPLY_DELIMITER in line:
                reply = json.JSONDecoder().raw_decode(line.partition(_REPLY_DELIMITER)[2])[0]
                assert "error" not in reply, reply["error"]
                return reply["value"]
            output_lines.append(line)
        raise AssertionError("The driver exited:\n" + "".join(output_lines[-40:]))

    def close(self, timeout=30):
        try:
            self._process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
