// Where the API server is, and how to prove who asks: from a service account, or from a kubeconfig.
import { readFile, stat } from "node:fs/promises";
import { isIPv6 } from "node:net";
import { dirname, resolve } from "node:path";
import { parse } from "yaml";
import * as z from "zod/mini";
import { defaultKubeconfig } from "../config/csi.ts";
import { errnoOf } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { codeOf, NoKubeconfig, PodUnreadable } from "./unreadable.ts";

/** The process's environment, and the directory under which well-known paths lie. */
export interface Surroundings {
  env: NodeJS.ProcessEnv;
  root: string;
}

export interface Credential {
  token?: string;
  /** In PEM, like `key`. */
  cert?: string;
  key?: string;
}

export interface ExecConfig {
  apiVersion: string;
  command: string;
  args: string[];
  env: Record<string, string>;
  /** For a plugin with `provideClusterInfo`. */
  cluster?: object;
}

export interface Access {
  server: string;
  ca?: string;
  serverName?: string;
  insecure?: boolean;
  proxyUrl?: string;
  credential: Credential;
  exec?: ExecConfig;
}

const serviceAccount = "/var/run/secrets/kubernetes.io/serviceaccount";

/** Where distributions keep kubelet's kubeconfig, if not in kubelet's own directory. */
const knownKubeconfigs = [
  "/etc/kubernetes/kubelet.conf",
  "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
  "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
  "/var/lib/k0s/kubelet.conf",
  "/var/snap/microk8s/current/credentials/kubelet.config",
];

const text = z.nullish(z.string());
const flag = z.nullish(z.boolean());
const listOf = <T extends z.ZodMiniType>(item: T) => z.nullish(z.array(item));

const clusterSchema = z.object({
  server: text,
  "certificate-authority": text,
  "certificate-authority-data": text,
  "insecure-skip-tls-verify": flag,
  "tls-server-name": text,
  "proxy-url": text,
  extensions: listOf(z.object({ name: text, extension: z.unknown() })),
});

const execSchema = z.object({
  apiVersion: text,
  command: z.string(),
  args: listOf(z.coerce.string()),
  env: listOf(z.object({ name: z.string(), value: z.nullish(z.coerce.string()) })),
  provideClusterInfo: flag,
});

const userSchema = z.object({
  token: text,
  tokenFile: text,
  "client-certificate": text,
  "client-certificate-data": text,
  "client-key": text,
  "client-key-data": text,
  exec: z.nullish(execSchema),
  "auth-provider": z.optional(z.unknown()),
});

const kubeconfigSchema = z.object({
  "current-context": text,
  contexts: listOf(z.object({ name: text, context: z.nullish(z.object({ cluster: text, user: text })) })),
  clusters: listOf(z.object({ name: text, cluster: z.nullish(clusterSchema) })),
  users: listOf(z.object({ name: text, user: z.nullish(userSchema) })),
});

async function read(path: string, what: string): Promise<string> {
  try {
    return await readFile(path, "utf8");
  } catch (error) {
    throw new PodUnreadable(`${what} ${quote(path)} cannot be read (${codeOf(error)})`);
  }
}

async function fromServiceAccount({ env, root }: Surroundings): Promise<Access> {
  const { KUBERNETES_SERVICE_HOST: host = "", KUBERNETES_SERVICE_PORT: port } = env;
  const token = await read(`${root}${serviceAccount}/token`, "the service account's token");
  return {
    server: `https://${isIPv6(host) ? `[${host}]` : host}:${port || 443}`,
    ca: await read(`${root}${serviceAccount}/ca.crt`, "the service account's CA"),
    credential: { token: token.trim() },
  };
}

function currentContext(path: string, source: string, chosen?: string) {
  const unusable = (why: string) => new PodUnreadable(`the kubeconfig ${quote(path)} ${why}`);
  let document: unknown;
  try {
    document = parse(source, { logLevel: "error", uniqueKeys: false, merge: true });
  } catch (error) {
    throw unusable(`cannot be used (${codeOf(error)})`);
  }
  const parsed = z.safeParse(kubeconfigSchema, document ?? {});
  if (!parsed.success) throw unusable(`has a bad ${parsed.error.issues[0]?.path.join(".") || "form"}`);
  const { "current-context": current, contexts, clusters, users } = parsed.data;
  const context = contexts?.find(({ name }) => name === (chosen ?? current))?.context;
  if (chosen && !context) throw unusable(`has no context ${quote(chosen)}`);
  const cluster = clusters?.find(({ name }) => name === context?.cluster)?.cluster;
  const user = users?.find(({ name }) => name === context?.user)?.user ?? {};
  if (!context || !cluster?.server) throw unusable("has no current cluster");
  if (user["auth-provider"]) throw unusable("uses an auth-provider; use an exec plugin in its place");
  const server = cluster.server.includes("://") ? cluster.server : `https://${cluster.server}`;
  return { server, cluster, user };
}

export async function fromKubeconfig(path: string, context?: string): Promise<Access> {
  const { server, cluster, user } = currentContext(path, await read(path, "the kubeconfig"), context);
  const beside = (file: string): string => resolve(dirname(path), file);
  const contentOf = async (file?: string | null, base64?: string | null) => {
    if (base64) return Buffer.from(base64, "base64").toString();
    return file ? read(beside(file), "the kubeconfig's file") : undefined;
  };
  const ca = await contentOf(cluster["certificate-authority"], cluster["certificate-authority-data"]);
  const { exec } = user;
  const { extensions, "certificate-authority": _, ...clusterInfo } = cluster;
  return {
    server,
    ca,
    serverName: cluster["tls-server-name"] || undefined,
    insecure: Boolean(cluster["insecure-skip-tls-verify"]),
    proxyUrl: cluster["proxy-url"] || undefined,
    credential: {
      token: ((await contentOf(user.tokenFile)) ?? user.token)?.trim(),
      cert: await contentOf(user["client-certificate"], user["client-certificate-data"]),
      key: await contentOf(user["client-key"], user["client-key-data"]),
    },
    exec: exec
      ? {
          apiVersion: exec.apiVersion ?? "client.authentication.k8s.io/v1",
          // As in client-go, a bare name is looked up in PATH.
          command: exec.command.includes("/") ? beside(exec.command) : exec.command,
          args: exec.args ?? [],
          env: Object.fromEntries((exec.env ?? []).map(({ name, value }) => [name, value ?? ""])),
          cluster: exec.provideClusterInfo
            ? {
                ...clusterInfo,
                "certificate-authority-data": ca && Buffer.from(ca).toString("base64"),
                config: extensions?.find(({ name }) => name === "client.authentication.k8s.io/exec")
                  ?.extension,
              }
            : undefined,
        }
      : undefined,
  };
}

async function findKubeconfig(usual: string, root: string): Promise<string> {
  const places = [usual, ...knownKubeconfigs.map((path) => root + path)];
  for (const path of places) {
    if ((await stat(path).then(() => undefined, errnoOf)) !== "ENOENT") return path;
  }
  throw new NoKubeconfig(`no kubeconfig is at ${places.map(quote).join(", ")}; set kubernetes.kubeconfig`);
}

/** Reads the files anew: they appear only once the node has joined, and tokens and certificates rotate. */
export async function readAccess(
  { kubeconfig, kubeletDir }: { kubeconfig?: string; kubeletDir: string },
  surroundings: Surroundings,
): Promise<Access> {
  if (!kubeconfig) return fromServiceAccount(surroundings);
  const isDefault = kubeconfig === defaultKubeconfig(kubeletDir);
  return fromKubeconfig(isDefault ? await findKubeconfig(kubeconfig, surroundings.root) : kubeconfig);
}
