# What a notebook has set up besides its variables, with how to read it and how to put it back.
#
# Only what differs from the kernel's start is saved. The rest belongs to the pod, and may differ in the next.

LOCALE <- paste0("LC_", c("COLLATE", "CTYPE", "MONETARY", "NUMERIC", "TIME", "MESSAGES", "PAPER", "MEASUREMENT"))
START_UP_FILES <- c("~/.Renviron", "~/.Rprofile")
IN_USE <- c("IRkernel", "pbdZMQ", "evaluate")  # by the very request that would load them again

attached <- new.env(parent = emptyenv())  # what this restore has attached, by its key in the old search path
placed <- NULL  # the last of those

read_environ <- function() as.list(Sys.getenv())
read_locale <- function() sapply(LOCALE, Sys.getlocale, simplify = FALSE)
read_options <- function() (all <- options())[names(all) != "try.outFile"]  # which IRkernel sets for each cell

note_start <- function() {
    globals <- new.env(parent = emptyenv())  # Enterprise Gateway's launcher leaves some 25 there
    copy_bindings(globalenv(), setdiff(names(globalenv()), ".Random.seed"), globals)
    list(
        globals = globals,
        environ = read_environ(),
        locale = read_locale(),
        options = read_options(),
        libraries = .libPaths(),
        namespaces = loadedNamespaces(),
        search = search(),
        start_up_files = file.mtime(START_UP_FILES)
    )
}

# The entries that differ, with NULL for one that has gone.
changes <- function(before, now) {
    names <- union(names(now), names(before))
    names <- names[!vapply(names, function(name) identical(before[[name]], now[[name]]), NA)]
    sapply(names, function(name) now[[name]], simplify = FALSE)
}

# The global names that the notebook has bound.
own_names <- function() {
    launchers <- state$start$globals
    all <- names(globalenv())
    both <- intersect(all, names(launchers))
    value_of <- function(name, env) if (length(plain_names(env, name))) address(env[[name]]) else ""
    is_same <- vapply(both, function(name) value_of(name, globalenv()) == value_of(name, launchers), NA)
    setdiff(all, both[is_same])
}

write_environ <- function(changed) {
    for (name in names(changed)) {
        if (is.null(changed[[name]])) Sys.unsetenv(name) else do.call(Sys.setenv, changed[name])
    }
}

write_locale <- function(changed) {
    for (name in names(changed)) {
        if (!nzchar(Sys.setlocale(name, changed[[name]]))) left_out(paste(changed[[name]], "is not in the new pod"))
    }
}

write_folder <- function(folder) {
    dir.create(folder, recursive = TRUE, showWarnings = FALSE)
    setwd(folder)
}

# Each R process has a temporary folder of its own. This one's becomes a link to the old, so both paths find a file.
write_tempdir <- function(old) {
    new <- tempdir()
    if (!dir.exists(old) || normalizePath(new) == old) return()
    present <- list.files(new, all.files = TRUE, no.. = TRUE)
    stopifnot(file.rename(file.path(new, present), file.path(old, present)), file.remove(new), file.symlink(old, new))
}

load_namespace <- function(package) {
    if (isNamespaceLoaded(package$name)) return()
    libraries <- c(package$library, .libPaths())
    if (!length(find.package(package$name, libraries, quiet = TRUE))) left_out("it is not in the new pod")
    loadNamespace(package$name, libraries)
}

read_package <- function(name) {
    list(name = name, library = if (name != "base") dirname(getNamespaceInfo(name, "path")))
}

# The search path is put back from its end, each entry just before the last.
place <- function(entry) {
    position <- function(env) Position(function(at) identical(as.environment(at), env), seq_along(search()))
    is_attached <- function() entry$name %in% search()
    before <- function() if (is.null(placed)) 2L else position(placed)
    if (!is.null(entry$package)) {
        load_namespace(entry$package)
        if (is_attached() && !is.null(placed) && match(entry$name, search()) > before()) {
            detach(entry$name, character.only = TRUE, force = TRUE)
        }
        if (!is_attached()) {
            library(
                entry$package$name, pos = before(), lib.loc = c(entry$package$library, .libPaths()),
                character.only = TRUE, warn.conflicts = FALSE, exclude = entry$excluded
            )
        }
    }
    found <- match(entry$key, search_keys())
    env <- if (is.na(found)) attach(NULL, before(), entry$name, FALSE) else as.environment(found)
    placed <<- attached[[entry$key]] <- env
}

read_search_path <- function() {
    all <- search()
    keys <- search_keys()
    lapply(rev(seq_along(all)[-1L]), function(position) {
        env <- as.environment(position)
        entry <- list(name = all[[position]], key = keys[[position]])
        package <- sub("^package:", "", entry$name)
        if (package != entry$name && isNamespaceLoaded(package)) {
            entry$package <- read_package(package)
            hidden <- setdiff(getNamespaceExports(package), names(env))
            entry$excluded <- hidden[!startsWith(hidden, ".")]
        }
        entry
    })
}

# The methods that the notebook has registered, by the namespace of their generic.
read_s3_methods <- function() {
    is_own <- function(method) is.function(method) && identical(topenv(environment(method) %||% baseenv()), globalenv())
    found <- sapply(loadedNamespaces(), simplify = FALSE, function(package) {
        table <- asNamespace(package)[[".__S3MethodsTable__."]]
        if (!is.null(table)) Filter(is_own, mget(plain_names(table), table))
    })
    Filter(length, found)
}

write_s3_methods <- function(found) {
    for (package in names(found)) list2env(found[[package]], namespace_of(package)[[".__S3MethodsTable__."]])
}

# Each kind of setting, with the function that puts it back. The names are part of the saved format.
WRITERS <- list(
    count = function(count) kernel$execution_count <- count,
    environ = write_environ,
    locale = write_locale,
    folder = write_folder,
    tempdir = write_tempdir,
    umask = Sys.umask,
    libraries = function(paths) .libPaths(paths, include.site = FALSE),
    upgrades = function(nothing) reload_upgraded(),
    options = options,
    namespace = load_namespace,
    search = place,
    detached = function(kept) {
        for (name in setdiff(search(), kept)) detach(name, character.only = TRUE, force = TRUE)
    },
    attached = function(entry) copy_bindings(entry$copy, names(entry$copy), attached[[entry$key]]),
    removed = function(names) rm(list = intersect(names, names(globalenv())), envir = globalenv()),
    s3 = write_s3_methods,
    palette = function(colours) if (!identical(colours, grDevices::palette())) grDevices::palette(colours),
    theme = function(theme) namespace_of("ggplot2")$theme_set(theme),
    held = function(held) state$held <- held,
    seed = function(seed) {
        do.call(RNGkind, as.list(seed$kind))
        rm(".Random.seed", envir = globalenv())
        if (!is.null(seed$state)) assign(".Random.seed", seed$state, globalenv())
    }
)

# Calls `add(kind, label, value, is_early)` for each setting, in the order in which they are put back.
read_settings <- function(add) {
    start <- state$start
    changed <- changes(start$options, read_options())
    is_plain <- vapply(changed, function(value) is.null(value) || (is.atomic(value) && !is.object(value)), NA)
    entries <- read_search_path()

    add("count", "the execution count", kernel$execution_count, TRUE)
    add("environ", "the environment variables", changes(start$environ, read_environ()), TRUE)
    add("locale", "the locale", changes(start$locale, read_locale()), TRUE)
    add("umask", "the umask", Sys.umask(), TRUE)
    if (!is.null(getwd())) add("folder", "the working directory", getwd(), TRUE)
    add("tempdir", "tempdir()", normalizePath(tempdir(), mustWork = FALSE), TRUE)
    if (!identical(start$libraries, .libPaths())) add("libraries", ".libPaths()", .libPaths(), TRUE)
    add("upgrades", "the upgrades of IRkernel's packages", NULL, TRUE)
    add("options", "options()", changed[is_plain], TRUE)  # some packages read theirs as they load
    for (name in setdiff(loadedNamespaces(), start$namespaces)) {
        add("namespace", paste("package", name), read_package(name), TRUE)
    }
    for (entry in entries) add("search", sub(":", " ", entry$name), entry, TRUE)
    add("detached", "the search path", search(), TRUE)
    add("removed", "the removal of the launcher's variables", setdiff(names(start$globals), names(globalenv())), TRUE)

    for (position in seq_along(entries)) {
        entry <- entries[[position]]
        if (is.null(entry$package) && !entry$name %in% start$search) {
            env <- as.environment(length(entries) + 2L - position)
            copy <- new.env(parent = emptyenv())
            copy_bindings(env, names(env), copy)
            add("attached", sprintf("attach(%s)", entry$name), list(key = entry$key, copy = copy), FALSE)
        }
    }
    add("options", "options()", changed[is_plain], FALSE)
    for (name in names(changed)[!is_plain]) add("options", paste("option", name), changed[name], FALSE)
    add("s3", "the registered S3 methods", read_s3_methods(), FALSE)
    add("palette", "palette()", grDevices::palette(), FALSE)
    if (isNamespaceLoaded("ggplot2")) add("theme", "ggplot2's theme", ggplot2::theme_get(), FALSE)
    add("held", "the links to variables that are still saved", state$held, FALSE)
    add("seed", "the random seed", list(state = globalenv()$.Random.seed, kind = RNGkind()), FALSE)
}

# R has started before the files were back. Read what it would have read after a restart, and return any remarks.
catch_up_with_files <- function() {
    is_new <- file.exists(START_UP_FILES) & !mapply(identical, file.mtime(START_UP_FILES), state$start$start_up_files)
    if (is_new[[1L]]) readRenviron(START_UP_FILES[[1L]])
    .libPaths(c(unlist(strsplit(Sys.getenv(c("R_LIBS", "R_LIBS_USER")), ":")), .libPaths()))
    reload_upgraded()
    if (is_new[[2L]]) source(START_UP_FILES[[2L]])
    sprintf("Package %s keeps the image's version, since the kernel itself runs on it.", upgraded())
}

# The loaded packages of which the libraries now have another version.
upgraded <- function() {
    Filter(x = loadedNamespaces(), function(name) {
        files <- file.path(.libPaths(), name, "Meta", "package.rds")
        files <- files[file.exists(files)]
        length(files) && readRDS(files[[1L]])$DESCRIPTION[["Version"]] != getNamespaceVersion(name)
    })
}

# IRkernel loads rlang, cli, vctrs and others from the image. A package that the user has installed may need newer ones.
reload_upgraded <- function() {
    if (!length(stale <- setdiff(upgraded(), IN_USE))) return()
    irkernel <- asNamespace("IRkernel")
    imported <- getNamespaceImports(irkernel)
    before <- search()
    unloaded <- character()
    unload <- function(name) {
        for (user in getNamespaceUsers(name)) if (isNamespaceLoaded(user)) unload(user)
        path <- getNamespaceInfo(name, "path")
        unloaded <<- c(name, unloaded)
        unloadNamespace(name)
        if (name %in% stale) {  # or R would use the old code and data that it holds for those paths
            if (name %in% vapply(.dynLibs(), `[[`, "", "name")) library.dynam.unload(name, path)
            for (file in c("R/sysdata.rdb", "data/Rdata.rdb")) .Internal(lazyLoadDBflush(file.path(path, file)))
        }
    }
    .Internal(unregisterNamespace("IRkernel"))  # R unloads nothing that a loaded package imports
    on.exit({
        .Internal(registerNamespace("IRkernel", irkernel))
        for (position in which(names(imported) %in% unloaded)) {
            space <- loadNamespace(names(imported)[[position]])
            names <- if (isTRUE(imported[[position]])) getNamespaceExports(space) else imported[[position]]
            for (name in intersect(names, names(parent.env(irkernel)))) {
                rebind(parent.env(irkernel), name, list2env(list(value = getExportedValue(space, name))))
            }
        }
        for (name in setdiff(before, search())) {
            package <- sub("^package:", "", name)
            library(package, pos = match(name, before), character.only = TRUE, warn.conflicts = FALSE)
        }
    })
    for (name in stale) if (isNamespaceLoaded(name)) unload(name)
}
