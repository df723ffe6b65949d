import { readFile } from "node:fs/promises";

export interface FileContext {
  user: string;
  role: string;
  type: string;
}

const readOrEmpty = (path: string): Promise<string> => readFile(path, "utf8").catch(() => "");

/** The context, less its level, that container runtimes give to volumes on this node. They read the same files. */
export async function runtimeFileContext(root = ""): Promise<FileContext> {
  const policy = /^SELINUXTYPE=\s*"?([\w.-]+)/m.exec(await readOrEmpty(`${root}/etc/selinux/config`))?.[1];
  const contexts =
    (await readOrEmpty(`${root}/usr/share/containers/selinux/contexts`)) ||
    (await readOrEmpty(`${root}/etc/selinux/${policy}/contexts/lxc_contexts`));
  const [, user = "system_u", role = "object_r", type = "container_file_t"] =
    /^\s*file\s*=\s*"?([\w.-]+):([\w.-]+):([\w.-]+)/m.exec(contexts) ?? [];
  return { user, role, type };
}
