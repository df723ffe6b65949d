// What an OCI runtime tells a hook: the container's state on standard input, and config.json in its bundle.
import { createReadStream } from "node:fs";
import { join } from "node:path";
import type { Readable } from "node:stream";
import * as z from "zod/mini";
import { parseRequest, pathSchema } from "../../platform/schema/request.ts";
import { errnoOf, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";

const maxDocumentBytes = 16 << 20;

const annotationsSchema = z.nullish(z.record(z.string(), z.string()));
const stateSchema = z.object({
  id: z.optional(z.string()),
  bundle: pathSchema,
  annotations: annotationsSchema,
});
const mountSchema = z.object({
  destination: z.string(),
  type: z.optional(z.string()),
  source: z.optional(z.string()),
  options: z.nullish(z.array(z.string())),
});
const configSchema = z.object({
  annotations: annotationsSchema,
  mounts: z.nullish(z.array(mountSchema)),
  process: z.nullish(z.object({ selinuxLabel: z.optional(z.string()) })),
  linux: z.nullish(z.object({ mountLabel: z.optional(z.string()) })),
});

export type Mount = z.infer<typeof mountSchema>;

export interface Container {
  id: string;
  bundle: string;
  annotations: Record<string, string>;
  mounts: Mount[];
  mountLabel?: string;
  processLabel?: string;
}

export async function readContainer(input: Readable): Promise<Container> {
  const {
    id = "",
    bundle,
    annotations,
  } = await readDocument(input, "the state on standard input", stateSchema);
  const path = join(bundle, "config.json");
  const config = await readDocument(createReadStream(path), quote(path), configSchema);
  return {
    id,
    bundle,
    annotations: { ...config.annotations, ...annotations },
    mounts: config.mounts ?? [],
    mountLabel: config.linux?.mountLabel || undefined,
    processLabel: config.process?.selinuxLabel || undefined,
  };
}

/**
 * Told by what CRI-O and containerd add to each container, which a pod's author cannot take away. Podman sets
 * some of CRI-O's annotations too, but not these.
 */
export function isPod({ annotations }: Container): boolean {
  return (
    annotations["io.container.manager"] === "cri-o" ||
    Object.keys(annotations).some((name) =>
      /^io\.kubernetes\.(pod\.|cri\.|cri-o\.(Labels|Metadata)$)/.test(name),
    )
  );
}

async function readDocument<T>(input: Readable, name: string, schema: z.ZodMiniType<T>): Promise<T> {
  try {
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of input) {
      size += chunk.length;
      if (size > maxDocumentBytes) throw new Refusal("too-large", "it is larger than 16 MiB");
      chunks.push(chunk);
    }
    return parseRequest(schema, JSON.parse(Buffer.concat(chunks).toString()));
  } catch (error) {
    if (error instanceof Refusal) throw new Refusal(error.code, `cannot use ${name}: ${error.message}`);
    // The parser's own message would quote the document, which holds the container's environment.
    const cause = errnoOf(error) ?? "it is not JSON";
    throw new Refusal("invalid-request", `cannot use ${name}: ${cause}`, {
      remedy: "this command is run by an OCI runtime",
    });
  }
}
