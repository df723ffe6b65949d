import { type Commands, runProgram } from "./program.ts";

// Only the module of the command in hand is started, so the guard holds none of the daemon.
const modules: [names: string[], load: Commands][] = [
  [["survey"], () => import("./commands/survey.ts")],
  [["why"], () => import("./commands/why.ts")],
  [["prepare", "check", "usage"], () => import("./commands/tree.ts")],
  [["track", "untrack", "volumes"], () => import("./commands/volumes.ts")],
  [["jobs", "cancel"], () => import("./commands/jobs.ts")],
  [["serve"], () => import("./commands/serve.ts")],
  [["reload", "guard", "detach"], () => import("./commands/attach.ts")],
  [["hook"], () => import("./commands/hook.ts")],
  [["doctor"], () => import("./commands/doctor.ts")],
  // These describe every command, so no name selects them alone.
  [[], () => import("./commands/reference.ts")],
];

export function runAnyCommand(args: string[]): Promise<void> {
  const named = modules.filter(([names]) => names.includes(args[0] ?? ""));
  const loads = (named.length > 0 ? named : modules).map(([, load]) => load);
  return runProgram(args, loads);
}
