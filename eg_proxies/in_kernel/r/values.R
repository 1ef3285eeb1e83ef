# Divides R's values into parts that load separately, and yet keep what they shared.
#
# An item is a variable or a setting. Its value is the binding `value` of a holder, which is an environment, so that a
# promise or an active binding is saved without being run. `serialize` asks a hook about each environment that it meets.
# Those that several items reach go into a shared part, one for each such set of items, and later parts name them.
#
# No hook sees a vector. So while a save lasts, each large vector that is found in two places is replaced there by an
# environment that holds it, called a box. Loading turns the name of a box back into the vector.
#
# R copies a value that it believes to be referred to twice before changing it. So nothing here may keep one in a list.

LARGE <- 8192L  # elements
NODES <- 2000L  # of one item that are searched for large vectors. Each that is found earns more.
BATCH <- 1000L  # environments. `serialize` takes time by the square of their number.
SHALLOW <- 2^16  # bytes of stack. A batch follows a deeper value to its end, to learn whether it is too deep to save.
FIXED_ATTRIBUTES <- c("names", "dim", "dimnames", "row.names", "class", "levels", "tsp", "srcref")
S4_VERSION <- as.character(list(methods:::.newExternalptr()))  # the pointer that each S4 class has
NULL_POINTER <- serialize(methods:::.newExternalptr(), NULL)  # which loads as a new one each time

address <- function(x) as.character(list(.Internal(address(x))))
new_table <- function() utils::hashtab("address")
gethash <- utils::gethash  # for the hooks, which are called for every reference. `[[` takes several times as long.
sethash <- utils::sethash
new_holder <- function() new.env(hash = FALSE, parent = emptyenv())
empty <- function(env) rm(list = names(env), envir = env)

# Copies bindings without running them.
copy_bindings <- function(from, names, to, as = names) .Internal(importIntoEnv(to, as, from, names))

# Those of the names that can be read without running any code.
plain_names <- function(env, all = names(env)) {
    all <- all[!vapply(all, bindingIsActive, NA, env)]
    all[!rlang::env_binding_are_lazy(env, all)]
}

# The first so many of those, in an environment of any class. `names` would call a method of that.
readable_names <- function(env, most = Inf) {
    all <- ls(envir = env, all.names = TRUE, sorted = FALSE)
    plain_names(env, utils::head(all[all != "..."], most))
}

is_saved_by_name <- function(env) {
    name <- attr(env, "name", exact = TRUE)
    is_package <- is.character(name) && isTRUE(startsWith(name, "package:"))
    is_package || isNamespace(env) || any(vapply(list(globalenv(), baseenv(), emptyenv()), identical, NA, env))
}

# A name for each entry of the search path, in which one data frame may well be attached twice.
search_keys <- function() rev(make.unique(rev(search())))

# The environments that the next process has too, each with the name by which `live_environment` finds it there.
live_environments <- function() {
    live <- new_table()
    for (package in setdiff(loadedNamespaces(), "base")) {
        space <- asNamespace(package)
        for (name in plain_names(space)) {
            if (typeof(space[[name]]) == "environment") live[[space[[name]]]] <- c("package", package, name)
        }
    }
    keys <- search_keys()
    for (position in seq_along(keys)) live[[as.environment(position)]] <- c("attached", keys[[position]])
    live[[kernel]] <- "executor"
    live[[environment(kernel$send_response)]] <- "kernel"
    live
}

live_environment <- function(name) {
    switch(name[[1L]],
        package = get(name[[3L]], namespace_of(name[[2L]]), inherits = FALSE),
        attached = attached[[name[[2L]]]] %||% as.environment(match(name[[2L]], search_keys())),
        executor = kernel,
        kernel = environment(kernel$send_response)
    )
}

# Boxes

# Every place of a large vector or a data.table, by its address.
# A place is an environment, a name, and a path from that binding.
find_places <- function(holders, live) {
    places <- new.env(parent = emptyenv())
    seen <- new_table()
    budget <- 0
    search_environment <- function(env, depth) {
        if (!is.null(seen[[env]]) || !is.null(live[[env]]) || is_saved_by_name(env)) return()
        seen[[env]] <- TRUE
        for (name in readable_names(env, max(budget, 0))) search_value(.subset2(env, name), env, name, list(), depth)
        search_environment(parent.env(env), depth)
    }
    search_value <- function(x, env, name, path, depth) {
        if ((budget <<- budget - 1) < 0 || depth > 20L) return()
        type <- typeof(x)
        if (type == "environment") return(search_environment(x, depth + 1L))
        if (type == "closure") return(search_environment(environment(x), depth + 1L))
        size <- if (type == "list") length(unclass(x)) else if (is.atomic(x)) length(x) else 0L
        if (size >= LARGE || (type == "list" && is_table(x))) {
            key <- address(x)
            places[[key]] <- c(places[[key]], list(list(env = env, name = name, path = path)))
            budget <<- budget + 200
            if (size >= LARGE && !is_table(x)) return()
        }
        if (is.atomic(x)) return()
        if (type == "list") for (i in seq_len(size)) {
            if (budget > 0) search_value(.subset2(x, i), env, name, c(path, i), depth + 1L)
        }
        for (key in names(attributes(x))) {
            if (!key %in% FIXED_ATTRIBUTES) search_value(attr(x, key, TRUE), env, name, c(path, key), depth + 1L)
        }
    }
    for (holder in holders) {
        budget <- NODES
        try(search_environment(holder, 0L), silent = TRUE)  # a class's own `length` may fail
    }
    places
}

at_path <- function(x, path) {
    for (step in path) x <- if (is.character(step)) attr(x, step, TRUE) else .subset2(x, step)
    x
}

with_box <- function(x, path, box) {
    if (!length(path)) return(box)
    step <- path[[1L]]
    inner <- with_box(at_path(x, path[1L]), path[-1L], box)
    if (is.character(step)) `attr<-`(x, step, inner) else with_elements(x, step, list(inner))
}

# As `[<-`, but it calls no method of the list's class.
with_elements <- function(x, at, elements) {
    class <- attr(x, "class", TRUE)
    was_s4 <- isS4(x)
    attr(x, "class") <- NULL
    x[at] <- elements
    attr(x, "class") <- class
    asS4(x, was_s4, FALSE)
}

rebind <- function(env, name, from) {
    is_locked <- bindingIsLocked(name, env)
    if (is_locked) unlockBinding(name, env)
    copy_bindings(from, "value", env, name)
    if (is_locked) lockBinding(name, env)
}

# Names the shared tables, and returns the boxes. What it changes is put back when the request ends.
box_shared_vectors <- function(holders, live, nowhere) {
    boxes <- new_table()
    value_in <- function(places) at_path(.subset2(places[[1L]]$env, places[[1L]]$name), places[[1L]]$path)
    found <- Filter(function(each) length(each) > 1L, as.list(find_places(holders, live)))
    are_tables <- vapply(found, function(places) is_table(value_in(places)), NA)
    for (places in found[are_tables]) name_table(value_in(places), live)  # before a box makes copies of them
    for (places in found[!are_tables]) {
        box <- new_holder()
        box$value <- value_in(places)
        reaches_more <- FALSE  # which could lead back to the box
        note <- function(x) {
            reaches_more <<- TRUE
            ""
        }
        failure <- try(serialize(box$value, nowhere, xdr = FALSE, refhook = note), silent = TRUE)
        if (reaches_more || !is.null(failure)) next
        boxes[[box]] <- TRUE
        for (place in places) {
            before <- new_holder()
            copy_bindings(place$env, place$name, before, "value")
            at_end(rebind, place$env, place$name, before)
            after <- new_holder()
            after$value <- with_box(before$value, place$path, box)
            rebind(place$env, place$name, after)
        }
    }
    boxes
}

# Pointers

open_connections <- function() {
    numbers <- setdiff(getAllConnections(), 0:2)
    lapply(numbers, function(number) attr(getConnection(number), "conn_id"))
}

# What a pointer or a weak reference is to a save: "connection", "dead" once loaded, "harmless", a "hashtab",
# or one that the load "mends".
pointer_kind <- function(pointer, connections) {
    if (typeof(pointer) == "weakref") return("dead")
    at <- as.character(list(pointer))
    if (at == address(NULL)) return("mends")  # a data.table's reference to itself
    if (at == address(pointer)) return("hashtab")
    if (at == S4_VERSION) return("harmless")
    if (at %in% connections) return("connection")
    if (nchar(at) <= nchar("<pointer: 0xfffff>")) "harmless" else "dead"  # null, or the number of a closed connection
}

is_closed_connection <- function(x, connections) {
    id <- if (is.integer(x)) attr(x, "conn_id", TRUE)
    !is.null(id) && !as.character(list(id)) %in% connections
}

# What to call a value that would be of no use at all in another process, or NULL.
why_useless <- function(x, connections) {
    if (is.integer(x) && !is.null(attr(x, "conn_id", TRUE))) return("a connection")
    if (isS4(x) && inherits(x, c("DBIConnection", "DBIResult"))) return("a database connection")
    if (typeof(x) == "weakref") return("a weak reference")
    if (typeof(x) == "externalptr" && pointer_kind(x, connections) == "dead") "an external pointer"
}

# Saving

# Asks the hook about each reference once, after which R refers back to it. R would file every repeat of a name, which
# can make it ten times slower. The pointers of tables do repeat, since `mend_tables` counts them.
write_value <- function(value, connection, hook) {
    met <- new_table()
    serialize(value, connection, xdr = FALSE, refhook = function(x) {
        if (gethash(met, x, FALSE)) return()
        name <- hook(x)
        if (is.null(name) || name[[1L]] != "table") sethash(met, x, TRUE)
        name
    })
}

# Takes the items' holders and the connection to write to. Returns the commands of a save.
saving <- function(holders, out, connections) {
    nowhere <- open_file("/dev/null", "wb")
    live <- live_environments()
    boxes <- box_shared_vectors(holders, live, nowhere)
    # A set of items is a number. It stands for a smaller set and one more item, and 0 is the empty set.
    set_of <- new_table()
    smaller <- added <- integer()
    names_of <- new_table()  # of the shared environments
    shared <- list()

    new_set <- function(set, item) {
        number <- length(added) + 1L
        smaller[[number]] <<- set
        added[[number]] <<- item
        number
    }

    # Write the item, but for what an earlier one has written, and note all that it reaches.
    try_out <- function(item) {
        has_dead_pointer <- FALSE
        mending <- list()  # the pointers of fastmaps, which are behind `memoise` and many other caches
        skipped <- list()  # the environments that an earlier item has written
        pending <- list(holders[[item]])  # and those that are put off for a later batch
        room <- top <- NULL  # how many more this batch takes, and the stack at its first
        alone <- new_set(0L, item)
        is_counted <- TRUE
        grown <- new.env(parent = emptyenv())
        is_put_off <- function() {
            if (room == BATCH) top <<- Cstack_info()[["current"]]
            (room <<- room - 1L) < 0L && is_counted && isTRUE(Cstack_info()[["current"]] - top < SHALLOW)
        }
        note <- function(x) {
            set <- gethash(set_of, x, 0L)
            if (set == 0L && typeof(x) != "environment") {
                kind <- pointer_kind(x, connections)
                if (kind == "connection") left_out("holds a connection")
                if (kind == "dead" && !has_dead_pointer) has_dead_pointer <<- !any(vapply(mending, identical, NA, x))
                return(if (kind == "mends") "")
            }
            if (set == 0L && !is.null(gethash(live, x))) return("")
            if (set == 0L && is_put_off()) {
                pending[[length(pending) + 1L]] <<- x
                return("")
            }
            if (set == 0L || added[[set]] != item) {
                if (exists("ensure_restore_map", envir = x, inherits = FALSE)) {
                    mending <<- c(mending, list(.subset2(x, "key_idx_map")))
                }
                if (set == 0L) {
                    sethash(set_of, x, alone)
                    return()
                }
                key <- as.character(set)
                sethash(set_of, x, grown[[key]] <- grown[[key]] %||% new_set(set, item))
                if (is_counted) skipped[[length(skipped) + 1L]] <<- x
            }
            if (is_counted || !is.null(gethash(boxes, x))) ""
        }
        done <- 0L
        while (done < length(pending)) {
            batch <- pending[(done + 1L):min(done + BATCH %/% 4L, length(pending))]
            done <- done + length(batch)
            room <- BATCH
            write_value(batch, out, note)
        }
        is_counted <- FALSE
        write_value(skipped, nowhere, note)
        if (has_dead_pointer) TRUE
    }

    # Returns the users of each shared part. Whatever an environment reaches has the same users, or more.
    divide <- function(kept) {
        is_kept <- seq_along(holders) %in% kept
        count <- utils::numhash(set_of)
        all <- vector("list", count)
        sets <- integer(count)
        utils::maphash(set_of, function(env, set) {
            all[[count]] <<- env
            sets[[count]] <<- set
            count <<- count - 1L
        })
        distinct <- unique(sets)
        users <- lapply(distinct, function(set) {
            items <- integer()
            while (set) {
                items[[length(items) + 1L]] <- added[[set]]
                set <- smaller[[set]]
            }
            items[is_kept[items]]
        })
        keys <- vapply(users, paste, "", collapse = " ")
        which_set <- match(sets, distinct)
        group <- match(keys, keys)[which_set]
        is_box <- vapply(all, function(env) !is.null(gethash(boxes, env)), NA)
        is_shared <- !is_box & lengths(users)[which_set] > 1L
        members <- c(as.list(which(is_box)), unname(split(which(is_shared), group[is_shared])))
        first <- vapply(members, `[[`, 0L, 1L)
        turns <- order(!is_box[first], -lengths(users)[group[first]])
        shared <<- lapply(members[turns], function(positions) all[positions])
        for (part in seq_along(shared)) for (position in seq_along(shared[[part]])) {
            env <- shared[[part]][[position]]
            kind <- if (is.null(gethash(boxes, env))) "shared" else "box"
            sethash(names_of, env, c(kind, as.character(c(part, position))))
        }
        lapply(users[group[first[turns]]], I)
    }

    # A part is its content, and then the pointers of the hashtabs that were met in that.
    write <- function(content, own_part) {
        hashtabs <- new.env(parent = emptyenv())
        write_value(list(content, hashtabs), out, function(x) {
            if (!is.environment(x)) {
                kind <- pointer_kind(x, connections)
                if (kind == "hashtab") hashtabs[[address(x)]] <- x
                return(if (kind == "mends") c("table", ""))
            }
            name <- gethash(names_of, x)
            if (is.null(name)) gethash(live, x) else if (name[[2L]] != own_part) name
        })
        NULL
    }

    list(
        try_out = try_out,
        divide = function(...) divide(c(...)),
        write_item = function(item) write(holders[[item]], ""),
        write_shared = function(part) write(shared[[part]], as.character(part))
    )
}

# Loading

namespace_of <- function(package) {
    if (!isNamespaceLoaded(package) && !length(find.package(package, quiet = TRUE))) {
        left_out(sprintf("package %s is not in the new pod", package))
    }
    loadNamespace(package)
}

# `shared` has each shared part that came before, or the error that it met.
read_part <- function(path, shared) {
    input <- file(path, "rb", raw = TRUE)
    on.exit(close(input))
    pointers <- new_table()  # of data.tables
    foreign <- new_table()
    look_up <- function(name) {
        if (!name[[1L]] %in% c("shared", "box")) return(live_environment(name))
        part <- shared[[name[[2L]]]]
        if (inherits(part, "condition")) stop(part)
        part[[as.integer(name[[3L]])]]
    }
    resolve <- function(name) {
        if (name[[1L]] == "table") {
            sethash(pointers, pointer <- unserialize(NULL_POINTER), name[[2L]])
            return(pointer)
        }
        sethash(foreign, env <- look_up(name), TRUE)
        if (name[[1L]] == "box") env$value else env
    }
    # R puts the global environment in the place of a missing package, and an empty vector in the place of its vector.
    # It says so only in a warning or a message, and for the first only if it is asked to.
    on_condition <- function(condition) {
        for (frame in rev(seq_len(sys.nframe()))) {
            caller <- sys.function(frame)
            if (identical(caller, loadNamespace)) return()
            if (identical(caller, ..getNamespace)) namespace_of(sys.frame(frame)$name[[1L]])
            if (identical(caller, findPackageEnv)) namespace_of(sub("^package:", "", sys.frame(frame)$info))
        }
        if (inherits(condition, "warning")) stop(conditionMessage(condition))
    }
    before <- Sys.getenv("_R_NO_REPORT_MISSING_NAMESPACES_", NA)
    on.exit(write_environ(list(`_R_NO_REPORT_MISSING_NAMESPACES_` = if (!is.na(before)) before)), add = TRUE)
    Sys.setenv(`_R_NO_REPORT_MISSING_NAMESPACES_` = "false")
    both <- withCallingHandlers(unserialize(input, resolve), warning = on_condition, message = on_condition)
    # The first look into a loaded hashtab puts its keys in order, and in R 4.2 it misses what it looks for.
    for (pointer in as.list(both[[2L]])) try(gethash(structure(list(pointer), class = "hashtab"), NULL), silent = TRUE)
    part <- both[[1L]]
    if (utils::numhash(pointers) && isNamespaceLoaded("data.table")) mend_tables(part, pointers, foreign)
    part
}
