// Makes a pod's system calls with its user and groups. It is a process of its own, since IDs belong to a process.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import type { Scratch } from "../support/scratch.ts";
import type { PodSpec } from "./kubelet.ts";

const serveCalls = `
  const fs = require("node:fs");
  process.umask(0);
  require("node:readline").createInterface(process.stdin).on("line", (line) => {
    const [{ user, fsGroup }, call, args] = JSON.parse(line);
    process.setgroups([fsGroup]);
    process.setegid(user);
    process.seteuid(user);
    try {
      fs[call](...args);
      console.log("ok");
    } catch (error) {
      console.log(error.code);
    }
    process.seteuid(0);
  });`;

/** Calls a function of node:fs, and gives "ok" or the errno. */
export type Hands = (pod: PodSpec, call: string, ...args: unknown[]) => Promise<string>;

export function startHands(scratch: Scratch): Hands {
  const child = spawn(process.execPath, ["-e", serveCalls], { stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(child, "exit");
  const answers = createInterface(child.stdout)[Symbol.asyncIterator]();
  scratch.defer(() => {
    child.stdin.end();
    return exited;
  });
  return async (pod, call, ...args) => {
    child.stdin.write(`${JSON.stringify([pod, call, args])}\n`);
    const answer = await answers.next();
    if (answer.done) throw new Error("the pods' process has ended");
    return answer.value;
  };
}
