{
  "targets": [
    {
      "target_name": "volready",
      "sources": ["<!@(find native/ -name '*.cc' ! -path 'native/test/*' | sort)"],
      "include_dirs": ["native", "<!(node -p \"require('node-addon-api').include_dir\")"],
      "defines": ["NAPI_VERSION=9", "NAPI_CPP_EXCEPTIONS", "NODE_ADDON_API_CPP_EXCEPTIONS_ALL"],
      "cflags!": ["-fno-exceptions", "-O3"],
      "cflags_cc!": ["-fno-exceptions", "-fno-rtti", "-std=gnu++17"],
      "cflags_cc": ["-std=gnu++20", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
      # For libext2fs, which is loaded at first use. glibc has dlopen itself only from 2.34 on.
      "libraries": ["-ldl"],
      "ldflags": [
        # Threads stuck on a dead mount can outlive the environment that loaded the addon.
        "-Wl,-z,nodelete",
        # A node's C++ library may be older than the builder's, so take a private copy where there is one.
        "<!@(${CXX:-g++} -print-file-name=libstdc++.a | sed -n 's|^/.*|-static-libstdc++|p')",
        "-Wl,--exclude-libs,ALL",
        "-Wl,-Bsymbolic",
        "-Wl,--gc-sections"
      ]
    }
  ]
}
