// The `nri` section: which volumes that have no CSI driver are served, and how.
import * as z from "zod/mini";
import { podModesSchema } from "../schema/request.ts";
import { type ConfigProblem, objectName, ruleMatchers, ruleProblems, volumeSettingsSchema } from "./csi.ts";
import { booleanValue, socketPath } from "./values.ts";

const defaultNriSocket = "/var/run/nri/nri.sock";

const settingsSchema = z.omit(volumeSettingsSchema, { backgroundAfterSeconds: true, idmap: true });
const ruleSchema = z.strictObject({ ...ruleMatchers, ...z.partial(settingsSchema).shape });

export const nriConfigSchema = z.strictObject({
  socket: z._default(socketPath, defaultNriSocket),
  storageClasses: z._default(z.array(objectName("StorageClass"), "must be a list of names"), []),
  emptyDir: z._default(booleanValue, false),
  ...settingsSchema.shape,
  // kubelet never touches these volumes, so whatever works on them as they are must go on working.
  policy: z._default(settingsSchema.shape.policy, "on-root-mismatch"),
  modes: z._default(podModesSchema, "needed"),
  track: z._default(booleanValue, false),
  allowAttributes: z._default(z.array(z.enum([...z.keyof(settingsSchema).options, "track"])), []),
  rules: z._default(z.array(ruleSchema).check(z.maxLength(256)), []),
});
export type NriConfig = z.infer<typeof nriConfigSchema>;

/** The mistakes that no single key shows. */
export function nriConfigProblems({ nri }: { nri?: NriConfig }): ConfigProblem[] {
  if (!nri) return [];
  if (nri.storageClasses.length === 0 && !nri.emptyDir) {
    return [{ path: ["nri"], message: "serves nothing; name some storageClasses, or set emptyDir: true" }];
  }
  return ruleProblems(nri).map(({ path, message }) => ({ path: ["nri", ...path], message }));
}
