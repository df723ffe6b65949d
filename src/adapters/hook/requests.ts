import { resolve } from "node:path";
import * as z from "zod/mini";
import {
  limits,
  modesSchema,
  type PrepareRequest,
  parseRequest,
  policySchema,
} from "../../platform/schema/request.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { type Container, isPod, type Mount } from "./container.ts";

const annotationsSchema = z.strictObject({
  "volready/mounts": z.string("list the container's paths to prepare"),
  "volready/group": z.optional(z.string()),
  "volready/owner": z.optional(z.string()),
  "volready/modes": z.optional(modesSchema),
  "volready/policy": z.optional(policySchema),
});

/** As wide as the pattern in hooks.d/volready.json, so that a slip is refused rather than passed over. */
const isOurs = (name: string): boolean => /^volready[^a-z]/i.test(name);

export const asksForHook = ({ annotations }: Container): boolean => Object.keys(annotations).some(isOurs);

function readAnnotations({ annotations }: Container): z.infer<typeof annotationsSchema> {
  const ours = Object.entries(annotations).flatMap(([name, value]) =>
    isOurs(name) ? [[name, value.trim()]] : [],
  );
  // A misspelt name says more than the name that is missing because of it.
  parseRequest(z.partial(annotationsSchema), Object.fromEntries(ours));
  return parseRequest(annotationsSchema, Object.fromEntries(ours));
}

const isBind = ({ type, options }: Mount): boolean =>
  type === "bind" || Boolean(options?.some((option) => option === "bind" || option === "rbind"));

/** Of "ro" and "rw" the last one counts, as in mount(8). The recursive flag is applied after both. */
function isWritable({ options }: Mount): boolean {
  if (options?.includes("rro")) return false;
  return options?.findLast((option) => option === "ro" || option === "rw") !== "ro";
}

/** A name would be looked up on the node, where it may mean another account than in the container. */
function parseId(annotation: string, text: string | undefined): number | undefined {
  if (text === undefined) return undefined;
  if (/^\d{1,10}$/.test(text) && Number(text) <= limits.maxId) return Number(text);
  throw new Refusal(
    "invalid-request",
    `the annotation ${annotation} must be a number from 0 to ${limits.maxId}, not ${quote(text)}`,
  );
}

function listedMounts(container: Container, list: string): Mount[] {
  // A later mount hides an earlier one at the same place.
  const mountAt = (path: string): Mount | undefined =>
    container.mounts.findLast(({ destination }) => resolve("/", destination) === resolve("/", path.trim()));
  // Colons serve as well as commas, at which podman 4 splits the value of --annotation.
  const paths = list.split(",").flatMap((path) => (mountAt(path) ? path : path.split(":")));
  return paths
    .filter((path) => path.trim())
    .flatMap((path) => {
      const mount = mountAt(path);
      // A pod's annotations reach each of its containers, the sandbox too.
      if (mount || isPod(container)) return mount ?? [];
      throw new Refusal(
        "invalid-request",
        `the annotation volready/mounts lists ${quote(path.trim())}, but the container has no mount there`,
      );
    });
}

/** One request for each writable bind mount that the annotation `volready/mounts` lists. */
export function requestsFor(container: Container): PrepareRequest[] {
  const { bundle, mountLabel: label, processLabel } = container;
  const asked = readAnnotations(container);
  const group = parseId("volready/group", asked["volready/group"]);
  const owner = parseId("volready/owner", asked["volready/owner"]);
  const { "volready/modes": modes, "volready/policy": policy } = asked;
  const sources = listedMounts(container, asked["volready/mounts"]).flatMap((mount) =>
    mount.source && isBind(mount) && isWritable(mount) ? resolve(bundle, mount.source) : [],
  );

  if ([group, owner, modes, label].every((value) => value === undefined)) return [];
  const processType = label && processLabel?.split(":")[2];
  return [...new Set(sources)].map((path) => ({ path, group, owner, modes, policy, label, processType }));
}
