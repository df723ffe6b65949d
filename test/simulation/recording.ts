// Plays a history in memory, and records everything that was done to the volume, so that a real one can follow.
import type { Tree } from "../../src/core/prepare/tree.ts";
import type { History } from "./history.ts";
import { Node } from "./node.ts";
import { Scheduler } from "./scheduler.ts";
import { type Entry, pathOf, World } from "./world.ts";

export type Deed =
  | { does: "add" | "change"; path: string; isDirectory: boolean; fields: Partial<Entry> }
  | { does: "move"; path: string; to: string }
  | { does: "mount" | "unmount"; path: string; source?: string }
  /** The daemon's call on the tree that is mounted at `path`. */
  | { does: "call"; path: string; method: keyof Tree; args: unknown[]; answer: unknown };

/** `tree` and `mark` are as the deed left them. */
export type Recorded = Deed & { at: number; tree: string[]; mark?: string };

const calls = [
  "observe",
  "walk",
  "writeMark",
  "writeLastMapping",
  "dropSetgid",
  "addModeBits",
  "map",
  "remount",
];

class RecordedWorld extends World {
  readonly deeds: Recorded[] = [];

  #note(deed: Deed): void {
    const lineOf = (entry: Entry) =>
      `${pathOf(entry)} ${entry.mode.toString(8)} ${entry.uid}:${entry.gid} ${entry.label ?? "-"}`;
    this.deeds.push({
      ...deed,
      at: this.scheduler.now(),
      tree: this.entries.map(lineOf).sort(),
      mark: this.mark,
    });
  }

  override onOpened = (tree: Tree): void => {
    const { path } = tree;
    for (const method of calls) {
      const inMemory = tree[method].bind(tree);
      tree[method] = async (...args) => {
        const [order, , hooks] = args;
        if (method === "walk") {
          // A walk of this world takes no time, so its pods start before it or not at all.
          const onStart = (walk) =>
            hooks.onStart?.({
              ...walk,
              becomeSweep(since) {
                order.pods = { ...order.pods, since, areRunning: true };
                walk.becomeSweep(since);
              },
            });
          args[2] = { ...hooks, onStart };
        }
        const answer = await inMemory(...args);
        if (!hooks?.signal?.aborted)
          this.#note({ does: "call", path, method, args: args.slice(0, 2), answer });
        return answer;
      };
    }
  };

  override mount(path: string, source?: string): void {
    if (this.mounts.has(path)) return;
    super.mount(path, source);
    this.#note({ does: "mount", path, source });
  }

  override unmount(path: string): void {
    if (this.mounts.has(path)) this.#note({ does: "unmount", path });
    super.unmount(path);
  }

  override add(parent: Entry, fields): Entry {
    const entry = super.add(parent, fields);
    this.#note({ does: "add", path: pathOf(entry), isDirectory: entry.isDirectory, fields });
    return entry;
  }

  override change(entry: Entry, fields): void {
    super.change(entry, fields);
    this.#note({ does: "change", path: pathOf(entry), isDirectory: entry.isDirectory, fields });
  }

  override move(entry: Entry, to: Entry): void {
    const path = pathOf(entry);
    super.move(entry, to);
    this.#note({ does: "move", path, to: pathOf(entry) });
  }
}

/** Leaves out what a real disk here cannot be made to do: a context, a failed listing and a step of the clock. */
export async function record({ setting, steps }: History, top: string): Promise<Recorded[]> {
  const possible = { ...setting, hasXattrs: true, labelBy: setting.labelBy && ("walk" as const) };
  const world = new RecordedWorld(possible, new Scheduler(), true, top);
  await new Node(world, {}).play(steps.filter(({ does }) => !/listing|clock/.test(does)));
  return world.deeds;
}
