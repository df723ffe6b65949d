import { resolve } from "node:path";
import { limits, type PrepareRequest } from "../schema/request.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import type { Container, Mount } from "./container.ts";

const isBind = ({ type, options }: Mount): boolean =>
  type === "bind" || Boolean(options?.some((option) => option === "bind" || option === "rbind"));

/** Of "ro" and "rw" the last one counts, as in mount(8). The recursive flag is applied after both. */
function isWritable({ options }: Mount): boolean {
  if (options?.includes("rro")) return false;
  return options?.findLast((option) => option === "ro" || option === "rw") !== "ro";
}

/** A name would be looked up on the node, where it may mean another group than in the container. */
function parseGroup(text: string | undefined): number | undefined {
  if (text === undefined) return undefined;
  if (/^\s*\d{1,10}\s*$/.test(text) && Number(text) <= limits.maxId) return Number(text);
  throw new Refusal(
    "invalid-request",
    `the annotation volready/group must be a number from 0 to ${limits.maxId}, not ${quote(text)}`,
  );
}

/** One request for each writable bind mount that the annotation `volready/mounts` lists. */
export function requestsFor(container: Container): PrepareRequest[] {
  const { annotations, bundle, mounts, mountLabel: label, processLabel } = container;
  const listed = (annotations["volready/mounts"] ?? "").split(",").flatMap((path) => path.trim() || []);
  if (listed.length === 0) return [];
  const group = parseGroup(annotations["volready/group"]);

  const sources = listed.flatMap((path) => {
    // A later mount hides an earlier one at the same place.
    const mount = mounts.findLast(({ destination }) => resolve("/", destination) === resolve("/", path));
    if (!mount) {
      throw new Refusal(
        "invalid-request",
        `the annotation volready/mounts lists ${quote(path)}, but the container has no mount there`,
      );
    }
    return mount.source && isBind(mount) && isWritable(mount) ? [resolve(bundle, mount.source)] : [];
  });

  if (group === undefined && label === undefined) return [];
  const processType = label && processLabel?.split(":")[2];
  return [...new Set(sources)].map((path) => ({ path, group, label, processType }));
}
