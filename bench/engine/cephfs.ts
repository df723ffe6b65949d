// A real CephFS, whose servers share this machine's cores. Each run gets a client of its own, so its caches are cold.
import assert from "node:assert/strict";
import { Ceph } from "../../test/support/ceph.ts";
import { notPreparedFor } from "../../test/support/oracle.ts";
import { shell } from "../../test/support/run.ts";
import { median } from "../support/figures.ts";
import { time } from "./race.ts";
import { type Bench, ratioCell } from "./report.ts";
import { asNewlyMade, freshState, growTree } from "./tree.ts";

const fixedThreads = [4, 16, 64];
const [regrouping, restart] = ["A change of group", "A restart, 1% new"];
const kubelet = "kubelet's algorithm";

type Command = (root: string, group: string) => string[];

export async function benchCephFs({ scratch, peers, report, rounds, wants, files }: Bench): Promise<void> {
  const ceph = await Ceph.start(scratch);
  async function onNewClient<T>(work: (root: string) => T): Promise<T> {
    const client = await ceph.mount();
    const result = work(client.path);
    await client.unmount();
    return result;
  }

  const ours =
    (...flags: string[]): Command =>
    (root, group) =>
      peers.volready("prepare", root, "--group", group, "--policy", "always", ...flags);
  const theirs: Command = (root, group) => [peers.today, root, group, "-"];
  let { group } = freshState();
  await onNewClient((root) => time(ours()(growTree(root, 0, files(10_000)), group)));

  /** The median time of each command. Another client judges what the servers hold. */
  async function compete(commands: Record<string, Command>, before: () => unknown) {
    const times = new Map(Object.keys(commands).map((name) => [name, [] as number[]]));
    for (let round = 0; round < rounds; round++) {
      for (const [name, command] of Object.entries(commands)) {
        await before();
        times.get(name)?.push(await onNewClient((root) => time(command(root, group)).seconds));
        if (name === "ours")
          assert.deepEqual(await onNewClient((root) => notPreparedFor(root, Number(group))), []);
      }
    }
    return (name: string) => ({ seconds: median(times.get(name) ?? []) });
  }

  if (wants(regrouping)) {
    const fixed = Object.fromEntries(
      fixedThreads.map((count) => [`--threads ${count}`, ours("--threads", `${count}`)]),
    );
    const timeOf = await compete({ ours: ours(), [kubelet]: theirs, ...fixed }, () => {
      ({ group } = freshState());
    });
    report.compare(regrouping, "ceph", timeOf("ours"), kubelet, timeOf(kubelet), 3);
    for (const name of Object.keys(fixed))
      report.compare(regrouping, "ceph", timeOf("ours"), name, timeOf(name), 0.9);
    report.tableCell("Network storage", regrouping, "CephFS", ratioCell(timeOf("ours"), timeOf(kubelet)));
  }
  if (wants(restart)) {
    const timeOf = await compete({ ours: ours(), [kubelet]: theirs }, () =>
      onNewClient((root) => shell(root, asNewlyMade(files(10_000) / 100))),
    );
    report.compare(restart, "ceph", timeOf("ours"), kubelet, timeOf(kubelet));
    report.tableCell("Network storage", restart, "CephFS", ratioCell(timeOf("ours"), timeOf(kubelet)));
  }
}
