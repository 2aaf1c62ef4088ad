"""As much of the Hugging Face Hub's HTTP interface as the real client needs to upload and download."""

import base64
import hashlib
import http.server
import json
import re
from urllib.parse import unquote, urlsplit


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.public, self.blobs, self.downloads, self.writes = {}, set(), {}, [], []

    def commit_of(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, value, status=200, **headers):
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(text))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def route(self):
        pattern = r"/(?:api/)?(?:models/|datasets/)?([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)/?([^/]*)/?(.*))?"
        found = re.fullmatch(pattern, unquote(urlsplit(self.path).path))
        return found.groups() if found else (None,) * 4

    def do_GET(self):
        hub, (repo, action, _, name) = self.server, self.route()
        if repo not in hub.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        files, commit = hub.repos[repo], hub.commit_of(repo)
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            return self.reply([{"type": "file", "path": p, "size": len(files[p]), "oid": digests[p]} for p in files])
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.reply({"id": repo, "sha": commit, "private": repo not in hub.public, "siblings": siblings})
        if name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        hub.downloads += [name] * (self.command == "GET")
        return self.reply(files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def do_POST(self):
        hub, (repo, action, *_) = self.server, self.route()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.writes.append(self.path)
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != "Bearer hf_test" and action != "info":
            return self.reply({"error": "Invalid username or password."}, 401)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            is_new = (repo := f"{asked['organization']}/{asked['name']}") not in hub.repos
            if is_new and not (asked.get("private") or asked.get("visibility") == "private"):
                hub.public.add(repo)
            hub.repos.setdefault(repo, {})
            return self.reply({"url": f"{hub.address}/{repo}"}, 200 if is_new else 409)
        if action == "preupload":
            modes = {
                file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular"
                for file in json.loads(body)["files"]
            }
            return self.reply(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if action == "info":
            objects = json.loads(body)["objects"]
            uploads = [one | {"actions": {"upload": {"href": f"{hub.address}/blobs/{one['oid']}"}}} for one in objects]
            return self.reply({"transfer": "basic", "objects": uploads})
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del hub.repos[repo][value["path"]]
            elif line["key"] != "header":
                hub.repos[repo][value["path"]] = (
                    hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        commit = hub.commit_of(repo)
        return self.reply({"commitUrl": f"{hub.address}/{repo}/commit/{commit}", "commitOid": commit})
