import * as z from "zod/mini";
import { absolutePath, decimalNumber, pathPattern, wholeNumber } from "./values.ts";

// Some tools read a project ID as a signed number.
const projectId = wholeNumber(1, 2 ** 31 - 1);

export const quotaConfigSchema = z.prefault(
  z
    .strictObject({
      mode: z._default(z.enum(["auto", "require", "off"], "must be auto, require or off"), "auto"),
      projectsFile: z._default(absolutePath, "/etc/projects"),
      projidFile: z._default(absolutePath, "/etc/projid"),
      /** The default range lies above the runtimes' customary IDs and below kubelet's, which start at 1048577. */
      firstProjectId: z._default(projectId, 800_000),
      lastProjectId: z._default(projectId, 999_999),
      maxVolumes: z._default(wholeNumber(1, 100_000), 10_000),
      /** How often volumes are looked for, and checked against the disk. */
      scanIntervalSeconds: z._default(decimalNumber(0.1, 3600), 5),
      /** The least time between two walks of a volume that has no quota. */
      walkIntervalSeconds: z._default(decimalNumber(0.1, 86_400), 60),
      /** The most time that all such walks may take together. */
      walkSharePercent: z._default(decimalNumber(0.1, 100), 10),
    })
    .check(
      z.refine((quota) => quota.firstProjectId <= quota.lastProjectId, {
        path: ["lastProjectId"],
        error: "must not be below firstProjectId",
      }),
      z.refine((quota) => quota.projectsFile !== quota.projidFile, {
        path: ["projidFile"],
        error: "must be another file than projectsFile",
      }),
    ),
  {},
);
export type QuotaConfig = z.infer<typeof quotaConfigSchema>;

export const discoverConfigSchema = z._default(z.array(pathPattern, "must be a list of path patterns"), []);
