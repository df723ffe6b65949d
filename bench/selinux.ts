// A pod's wait on a node with SELinux enforcing, with `labelBy: mount` and fast starts, and with kubelet and
// containerd alone in the same guest. It has one CPU, and its clock counts a nanosecond for each instruction.
// kubelet alone needs minutes for 200,000 files there, so it gets a tenth of them unless --full is given.
//
// usage: npx tsx bench/selinux.ts [--smoke | --full]
import { guestNeed } from "../test/kubelet/node.ts";
import type { Pod } from "../test/kubelet/workloads.ts";
import { type Disk, SelinuxNode, usedAt } from "../test/selinux/node.ts";
import { withScratch } from "../test/support/scratch.ts";
import { median, report, smoke } from "./support/figures.ts";

const files = {
  small: 1000,
  large: smoke ? 2000 : 200_000,
  "small-alone": 1000,
  "large-alone": smoke ? 2000 : process.argv.includes("--full") ? 200_000 : 20_000,
};
type DiskName = keyof typeof files;
const roundsWithVolready = smoke ? 1 : 3;

interface Identity {
  group: number;
  level: string;
}

const firstIdentity: Identity = { group: 2000, level: "s0:c1,c2" };
const lastIdentities = new Map<DiskName, Identity>();
const sameIdentity = (disk: DiskName): Identity => lastIdentities.get(disk) ?? firstIdentity;
let identities = 0;
const newIdentity = (): Identity => ({ group: 3000 + ++identities, level: `s0:c3,c${10 + identities}` });

const tree = (name: string, count: number): Disk => ({
  type: "xfs",
  driver: name.endsWith("-alone") ? "direct" : "proxied",
  script: `for directory in dir-{1..${count / 500}}; do mkdir $directory; touch $directory/file-{1..500}; done
    ${usedAt(firstIdentity.level)}`,
});

let pods = 0;

/** The pod must be able to write a file that was there before. */
async function startPod(node: SelinuxNode, disk: DiskName, identity: Identity): Promise<Pod> {
  const options = { security: { fsGroup: identity.group }, script: `date >> /${disk}/dir-1/file-1` };
  const pod = await node.createPod(`pod-${++pods}`, disk, identity.level, options);
  const output = await pod.output();
  if (output !== "exit 0") throw new Error(`the pod cannot use the volume ${disk}: ${output}`);
  lastIdentities.set(disk, identity);
  return pod;
}

/** From kubelet's first sight of the pod to the pod's first line of output, both by the guest's clock. */
async function secondsToStart(node: SelinuxNode, disk: DiskName, identity: Identity): Promise<number> {
  const pod = await startPod(node, disk, identity);
  const times = await node.shell(`
    date +%s.%N -d "$(grep 'SyncLoop ADD.*"default/${pod.name}"' /var/log/kubelet.log | cut -d ' ' -f 2)"
    date +%s.%N -d "$(head -n 1 /var/log/pods/default_${pod.name}_*/main/0.log | cut -d ' ' -f 1)"`);
  await node.release(disk, pod);
  // Or kubelet would still be clearing up during the next start.
  await pod.gone();
  const [seen = 0, started = 0] = times.split("\n").map(Number);
  return started - seen;
}

/** The two disks take turns. */
async function compareSizes(
  node: SelinuxNode,
  disks: [small: DiskName, large: DiskName],
  rounds: number,
  atMost?: number,
): Promise<void> {
  const starts = { "a restart": sameIdentity, "a change of level and group": newIdentity };
  for (const [what, identityFor] of Object.entries(starts)) {
    const runs = disks.map((disk) => ({ disk, seconds: [] as number[] }));
    for (let round = 0; round < rounds; round++) {
      for (const { disk, seconds } of runs) seconds.push(await secondsToStart(node, disk, identityFor(disk)));
    }
    for (const { disk, seconds } of runs) {
      const each = seconds.map((value) => value.toFixed(2)).join(", ");
      report(`  ${what}, ${files[disk]} files`, median(seconds), `s  (${each})`);
    }
    const [small = 0, large = 0] = runs.map(({ seconds }) => median(seconds));
    report(`  ${what}, large against small`, large / small, "×", atMost);
  }
}

/** One process, with the pods' own user, group and label, takes turns between the two mounts. */
async function compareThroughput(
  node: SelinuxNode,
  identity: Identity,
  view: Pod,
  plain: Pod,
): Promise<void> {
  const bind = ({ uid }: Pod, point: string): string =>
    `mkdir ${point}; mount --bind /var/lib/kubelet/pods/${uid}/volumes/*csi/*/mount ${point}; mkdir -m 777 ${point}/work`;
  const output = await node.shell(`${bind(view, "/mnt/view")}; ${bind(plain, "/mnt/plain")}
    grep -q ' /mnt/view .*idmapped.*context=' /proc/self/mountinfo
    runcon system_u:system_r:container_t:${identity.level} setpriv --reuid 1000 --regid 1000 --groups ${identity.group} \\
      node /volready/test/selinux/inside/throughput.cjs ${smoke ? 3 : 81} /mnt/{view,plain}/work
    umount /mnt/{view,plain}`);
  console.log("Speed through the view, against the plain mount");
  for (const [work, ratios] of Object.entries<number[]>(JSON.parse(output))) {
    const ratio = median(ratios);
    report(`  ${work}`, ratio, smoke ? "×" : `×  (at least 0.97: ${ratio >= 0.97 ? "met" : "MISSED"})`);
  }
}

/** These starts are not timed, since the kernel's probes slow each call that they count. They also warm the node. */
async function examineRunningPods(node: SelinuxNode): Promise<void> {
  const identity = newIdentity();
  console.log("Labels read or written on files, at a change of level and group");
  const [callsAlone, plain] = await node.countLabelCalls(() => startPod(node, "small-alone", identity));
  report(`  kubelet and containerd alone, ${files["small-alone"]} files`, callsAlone, "calls");
  const [calls, view] = await node.countLabelCalls(async () => {
    const pod = await startPod(node, "large", identity);
    await pod.untilEvent(/was swept:|entries changed/);
    return pod;
  });
  report(`  volready and containerd, ${files.large} files, with the sweep`, calls, "calls", 0);

  await compareThroughput(node, identity, view, plain);
  await Promise.all([node.release("large", view), node.release("small-alone", plain)]);
}

const reason = guestNeed();
if (reason) throw new Error(reason);

await withScratch(async (scratch) => {
  const disks = Object.fromEntries(Object.entries(files).map(([name, count]) => [name, tree(name, count)]));
  const node = await SelinuxNode.boot(scratch, disks);
  await node.startDaemon();
  await examineRunningPods(node);

  console.log("volready, with the chart's head start of 0.5 s");
  await compareSizes(node, ["small", "large"], roundsWithVolready, 1.2);
  await node.stopDaemon();
  await node.startDaemon({ backgroundAfterSeconds: 0 });
  console.log("volready, with no head start");
  await compareSizes(node, ["small", "large"], roundsWithVolready, 1.2);
  console.log("kubelet and containerd alone");
  await compareSizes(node, ["small-alone", "large-alone"], 1);
});
