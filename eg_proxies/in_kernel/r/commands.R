# Serves one request of the gateway's, by starting `helper.py` and carrying out its commands.
#
# It runs after the other R files, in an environment of its own whose parent is the base package. So no name of
# the notebook's can stand in for a function. `kernel` is IRkernel's executor, and `request` is from `kernel_code.py`.

`%||%` <- function(x, otherwise) if (is.null(x)) otherwise else x
state <- kernel$.eg_proxies <- kernel$.eg_proxies %||% list2env(list(helpers = list(), held = list()))

endings <- list()
at_end <- function(action, ...) endings[[length(endings) + 1L]] <<- list(action, list(...))

open_file <- function(path, mode) {
    connection <- file(path, mode, raw = TRUE)
    at_end(close, connection)
    connection
}

left_out <- function(why) stop(errorCondition(why, class = "left_out"))

# Returns the variables and the settings as the helper lists them, and makes the commands of a save available.
begin_save <- function(path, connections) {
    holders <- items <- list()
    add <- function(holder, item) {
        at_end(empty, holder)
        holders[[length(holders) + 1L]] <<- holder
        items[[length(items) + 1L]] <<- item
    }
    read_settings(function(kind, label, value, is_early) {
        holder <- new_holder()
        item <- list(item = kind, label = label, is_early = is_early, can_wait = kind == "search")
        item$error <- tryCatch({ holder$value <- value; NULL }, error = conditionMessage)
        add(holder, item)
    })
    all <- sort(setdiff(own_names(), ".Random.seed"), method = "radix")
    keys <- all
    is_plain <- all %in% plain_names(globalenv(), all)
    keys[is_plain] <- vapply(all[is_plain], function(name) {
        if (is_closed_connection(globalenv()[[name]], connections)) NA_character_ else address(globalenv()[[name]])
    }, "")
    for (names in split(all, match(keys, keys, incomparables = NA))) {
        holder <- new_holder()
        copy_bindings(globalenv(), names[[1L]], holder, "value")
        holder$names <- names
        holder$is_locked <- vapply(names, bindingIsLocked, NA, globalenv())
        is_readable <- is_plain[[match(names[[1L]], all)]]
        add(holder, list(names = names, error = if (is_readable) why_useless(holder$value, connections)))
    }
    out <<- open_file(path, "wb")
    commands <<- c(commands, saving(holders, out, connections))
    fields <- c("item", "label", "is_early", "can_wait", "error")
    column <- function(field) unlist(lapply(items, function(item) item[[field]] %||% NA))
    columns <- sapply(fields, column, simplify = FALSE)
    names <- lapply(items, `[[`, "names")
    lapply(c(columns, list(names = as.character(unlist(names)), counts = lengths(names))), I)
}

# The file of each graphics device, by its number. It is "" for one that writes none, as IRkernel's own.
device_files <- function() {
    paths <- vapply(as.list(.Devices), function(device) attr(device, "filepath")[1L] %||% "", "")
    replace(paths, paths == "/dev/null", "")
}

shared <- new.env(parent = emptyenv())
bound <- character()

load_variable <- function(path, is_late) {
    holder <- read_part(path, shared)
    on.exit(empty(holder))
    names <- holder$names
    if (is_late && length(taken <- intersect(names, own_names()))) {
        left_out(sprintf("the name %s is in use: rename or delete it", taken[[1L]]))
    }
    rm(list = names[vapply(names, exists, NA, globalenv(), inherits = FALSE)], envir = globalenv())
    copy_bindings(holder, rep("value", length(names)), globalenv(), names)
    for (name in names[holder$is_locked]) lockBinding(name, globalenv())
    bound[length(bound) + seq_along(names)] <<- names
    NULL
}

commands <- list(
    start = function() {
        state$start <- state$start %||% note_start()
        NULL
    },
    begin_save = function(path) begin_save(path, notebooks_connections),
    flush = function() {
        for (number in setdiff(getAllConnections(), 0:2)) try(.Internal(flush(getConnection(number))), silent = TRUE)
    },
    devices = function() I(Filter(nzchar, device_files())),
    close_devices = function() for (number in which(nzchar(device_files()))) try(grDevices::dev.off(number), TRUE),
    catch_up_with_files = function() I(catch_up_with_files()),
    # Returns the shared parts that an earlier restore of that save has kept.
    begin_restore = function(save) I(names(list2env(as.list(state$held[[save]]), shared))),
    load_shared = function(path, part) {
        shared[[part]] <- tryCatch(read_part(path, shared), error = identity)
        NULL
    },
    load_setting = function(path, kind) {
        WRITERS[[kind]](read_part(path, shared)$value)
        NULL
    },
    load_variable = load_variable,
    undo_restore = function() rm(list = bound, envir = globalenv()),
    end_restore = function(save, ...) {
        parts <- Filter(function(part) !inherits(part, "condition"), mget(as.character(c(...)), shared))
        state$held[[save]] <- if (length(parts)) parts
        # R keeps S4 classes and methods under such names, and uses them only once it has been told of them.
        if (any(startsWith(bound, ".__"))) methods::cacheMetaData(globalenv(), TRUE, globalenv())
        NULL
    },
    on_wake = function() {
        if (!is.function(on_wake <- get0("on_wake", globalenv(), inherits = FALSE))) return()
        show <- function(condition) cat(trimws(conditionMessage(condition)), "\n", sep = "")
        lines <- utils::capture.output(invisible(withCallingHandlers(on_wake(), message = show, warning = show)))
        I(sprintf("on_wake(): %s", lines))
    }
)
CAN_HANG <- c("load_setting", "on_wake", "catch_up_with_files")  # which the helper then interrupts

# No class of condition says so, and the message may be in any language.
is_for_memory <- function(message) {
    own <- gettext(c("cannot allocate vector of size %0.1f Mb", "memory exhausted (limit reached?)"), domain = "R")
    grepl("allocate|memory exhausted", message) || any(startsWith(message, sub("%.*", "", own)))
}

carry_out <- function(name, arguments) {
    failure <- function(error) {
        kinds <- c("left_out", "stackOverflowError", "interrupt")
        message <- paste(conditionMessage(error), collapse = " ")
        list(error = message, kind = if (is_for_memory(message)) "memory" else intersect(kinds, class(error))[1L])
    }
    call <- function() do.call(commands[[name]], arguments)
    run <- if (name %in% CAN_HANG) interruptibly else function(call) call()
    tryCatch(list(value = run(call)), error = failure, interrupt = failure)
}

# An interrupt that is pending was meant for an earlier cell.
drop_interrupt <- function() tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = function(condition) NULL)

interruptibly <- function(call) {
    drop_interrupt()
    allowInterrupts(call())
}

# Returns the paths of the pipes to it and from it, or NULL if this image has no Python that will do.
start_helper <- function() {
    state$python <- state$python %||% Sys.which(Sys.getenv("PYSPARK_PYTHON", "python"))[[1L]]
    arguments <- shQuote(c("-IS", "-c", request$loader, request$name, as.character(Sys.getpid())))
    paths <- tryCatch(system2(state$python, arguments, stdout = TRUE, stderr = FALSE), error = function(error) NULL)
    if (length(paths) == 2L) paths
}

serve <- function() {
    if (getRversion() < "4.2" || !requireNamespace("rlang", quietly = TRUE)) return()
    paths <- state$helpers[[request$token]]
    state$helpers[[request$token]] <- NULL
    is_new <- is.null(paths) || !all(file.exists(paths))
    if (is_new && is.null(paths <- start_helper())) return()
    to <- open_file(paths[[1L]], "wb")
    from <- open_file(paths[[2L]], "rb")
    send <- function(text) {
        writeBin(charToRaw(enc2utf8(paste0(text, "\n"))), to)
        .Internal(flush(to))
    }
    if (is_new) {
        send(request$program)
        readBin(from, "raw")
    }
    send(request$call)
    repeat {
        size <- readBin(from, "integer", endian = "big")
        if (!length(size)) stop("the helper process has ended")
        command <- jsonlite::parse_json(rawToChar(readBin(from, "raw", size)))
        if (command[[1L]] == "return") break
        reply <- carry_out(command[[1L]], command[-1L])
        if (!is.null(out)) .Internal(flush(out))
        is_empty <- identical(reply, list(value = NULL))
        send(if (is_empty) "{}" else jsonlite::toJSON(reply, auto_unbox = TRUE, na = "null", null = "null"))
    }
    if (command[[3L]]) state$helpers[[request$token]] <- paths else send("null")
    command[[2L]]
}

serve_and_tidy <- function() {
    on.exit(for (ending in rev(endings)) try(do.call(ending[[1L]], ending[[2L]]), silent = TRUE))
    at_end(drop_interrupt)
    at_end(compiler::enableJIT, compiler::enableJIT(0L))  # compiling this code would take longer than running it
    tryCatch(serve(), error = function(error) list(error = conditionMessage(error)))
}

notebooks_connections <- as.character(open_connections())
out <- NULL  # the pipe for what is saved
answer <- suspendInterrupts(suppressWarnings(serve_and_tidy()))
if (!is.null(answer)) kernel$payload <- list(c(list(source = "eg-proxies"), answer))
