// What the container runtime's relabel costs on each volume, and whether `labelBy: mount` would spare it.
import { selinuxState } from "../../platform/host/selinux.ts";
import { contextOf, type Mount, mountHolding, readMounts } from "../../platform/tree/mountinfo.ts";
import { within } from "../../platform/util/async.ts";
import { explanationOf } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { counted, roughly } from "../../platform/util/format.ts";
import { absolutePath, defaultKubeletDir } from "../../platform/util/paths.ts";
import { judgeLabel } from "../survey/label.ts";
import { measure } from "../survey/measure.ts";
import { findTargets, type Target } from "../survey/targets.ts";
import { type Finding, fine, note, patienceSeconds } from "./finding.ts";

const name = "relabel";
/** A node may have a hundred volumes, and the survey is there for closer figures. */
const sampleSeconds = 0.1;

type Volume = Pick<Target, "path" | "source" | "volume">;

async function examine({ path, source, volume }: Volume, mount: Mount | undefined): Promise<Finding[]> {
  const context = mount && contextOf(mount);
  if (context) return [fine(name, `none for ${quote(volume)}, whose mount has the label ${quote(context)}`)];
  // kubelet asks for a relabel only where this option shows. So a dead server's mount is never touched.
  if (!mount?.superOptions.includes("seclabel")) return [];

  const measured = await within(patienceSeconds * 1000, measure(path, sampleSeconds));
  if (!measured) throw new Error(`no answer in ${patienceSeconds} s`);
  const { labels, inodes } = measured;
  if (!labels) return [];
  const cost =
    `${quote(volume)} has about ${counted(inodes, "file")}, whose labels the runtime reads in ` +
    `${roughly(labels.readSeconds)} at each start, or writes in ${roughly(labels.writeSeconds)} for a new level`;
  const { whyNotByMount } = judgeLabel(labels, source === "csi");
  return [
    whyNotByMount
      ? note(name, `${cost}; it cannot be labelled by mount, since ${whyNotByMount}`, "see docs/selinux.md")
      : note(
          name,
          `${cost}; it can be labelled by mount`,
          "set label: pod and labelBy: mount, and give the pod a level",
        ),
  ];
}

/** Of the volume at `path`, or else of each that kubelet has mounted. It says nothing where SELinux is off. */
export async function examineLabels(
  path: string | undefined,
  kubeletDir: string = defaultKubeletDir,
): Promise<Finding[]> {
  if (selinuxState() === "off") return [];
  const targets = await findTargets(kubeletDir).catch((): Target[] => []);
  const volumes: Volume[] =
    path === undefined
      ? [...new Map(targets.map((target) => [target.volume, target])).values()]
      : [targets.find((target) => target.path === path) ?? { path, source: "csi", volume: path }];
  const mounts = readMounts();
  const findings: Finding[] = [];
  for (const volume of volumes) {
    const mount = mountHolding(Buffer.from(absolutePath(volume.path)).toString("latin1"), mounts);
    const unread = (error: unknown): Finding[] => [
      note(name, `${quote(volume.volume)} could not be read: ${explanationOf(error)}`, "run volready survey"),
    ];
    findings.push(...(await examine(volume, mount).catch(unread)));
  }
  return findings;
}
