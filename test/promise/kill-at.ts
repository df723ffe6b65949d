// Kills a process just after the nth of some system calls, whichever thread makes it. strace counts for each thread
// apart, so here it stops the process after every such call, and this file counts.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

export interface Trap {
  /** The calls so far, by name. */
  calls: string[];
  hasKilled(): boolean;
  /** Lets go of a process that is still alive. */
  remove(): Promise<void>;
}

export async function killAt(pid: number, names: string[], nth: number): Promise<Trap> {
  const args = ["-f", "-p", `${pid}`, "-e", `trace=${names}`, "-e", `inject=${names}:signal=STOP`];
  const strace = spawn("strace", args, { stdio: ["ignore", "ignore", "pipe"] });
  const closed = once(strace, "close");
  const calls: string[] = [];
  const hasKilled = (): boolean => calls.length >= nth;
  let isRemoved = false;
  let stopping: string | undefined;

  await new Promise<void>((resolve, reject) => {
    createInterface(strace.stderr).on("line", (line) => {
      if (line.includes(`Process ${pid} attached`)) resolve();
      else if (line.startsWith("strace: attach")) reject(new Error(line));
      const [, thread, rest = ""] = /^\[pid +(\d+)\] (.*)/.exec(line) ?? [];
      if (hasKilled() || isRemoved) return;
      const [, name] = /^(?:<\.\.\. )?(\w+).*\) += /.exec(rest) ?? [];
      // strace also prints each call that is too new for it to know.
      if (name && !name.startsWith("syscall_")) calls.push(name);
      if (hasKilled()) process.kill(pid, "SIGKILL");
      if (rest.startsWith("--- SIGSTOP")) stopping = thread;
      if (rest.startsWith("--- stopped") && thread === stopping) process.kill(pid, "SIGCONT");
    });
    closed.then(() => reject(new Error("strace has ended")), reject);
  });

  return {
    calls,
    hasKilled,
    async remove() {
      isRemoved = true;
      // Asked politely, strace would wait for ever to detach from a leader that is a zombie.
      strace.kill(hasKilled() ? "SIGKILL" : "SIGTERM");
      await closed;
      if (!hasKilled()) process.kill(pid, "SIGCONT");
    },
  };
}
